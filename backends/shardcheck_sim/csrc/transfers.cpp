#include "transfers.h"

#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cstring>
#include <list>

#include "aliases.h"
#include "executor.h"

namespace sim {
namespace {

struct Transfer {
  std::shared_ptr<Operation> operation;
  at::Tensor pinned, values;
  bool downloads;
};

auto& transfers = *new std::list<Transfer>;

// The caller's own tensor has a Python object, whose release would take the GIL.
at::Tensor pinned_alias(const at::Tensor& tensor) {
  return view_like(tensor, tensor.storage(), kHostKeys);
}

void fill_with_nan(const at::Tensor& tensor) {
  at::Tensor nan = at::empty_like(tensor);
  std::memset(nan.storage().mutable_data(), 0xFF, nan.storage().nbytes());
  tensor.copy_(nan);
}

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return std::memcmp(a.contiguous().data_ptr(), b.contiguous().data_ptr(), a.nbytes()) == 0;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  PlainKernels plain;
  auto host_view = [](const at::Tensor& t) { return is_ours(t) ? on_host(t, "aten::copy_") : t; };
  at::Tensor source = host_view(from), target = host_view(to);
  auto operation = launch("aten::copy_", current_stream);
  touch(operation, from, false);
  touch(operation, to, true);
  const at::Tensor& host = is_ours(from) ? to : from;
  bool is_pageable = !is_ours(host) && !is_pinned(host.storage().data());
  bool blocks = !is_ours(host) && (!non_blocking || (is_ours(from) && is_pageable));
  if (blocks) host_waits(clock_of(current_stream));
  if (executor->skips_copy(from, to)) return to;
  if (blocks || is_ours(host) || is_pageable) {  // Pageable memory is staged.
    target.copy_(source);
    return to;
  }

  Lock lock(mutex);
  if (is_ours(from)) {
    // The device's own write is no host's: `touch` has checked its order.
    transfers.remove_if([&](Transfer& t) { return !t.downloads && t.pinned.is_alias_of(to); });
    transfers.push_back({operation, pinned_alias(to), source.clone(), true});
    fill_with_nan(to);
  } else {
    for (Transfer& earlier : transfers)  // The device may read back what it has downloaded.
      if (earlier.downloads && earlier.pinned.is_alias_of(from))
        earlier.pinned.copy_(earlier.values);
    target.copy_(source);
    transfers.push_back({operation, pinned_alias(from), from.clone(), false});
  }
  return to;
}

}  // namespace

void deliver_transfers(const Clock& host) {
  PlainKernels plain;
  transfers.remove_if([&](const Transfer& transfer) {
    if (!has_run(*transfer.operation, host)) return false;
    if (transfer.downloads)
      transfer.pinned.copy_(transfer.values);
    else if (!same_bytes(transfer.pinned, transfer.values))
      report_race("the host wrote to pinned memory that an upload may still read:\n  reads: " +
                  describe(*transfer.operation));
    return true;
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("_copy_from", copy_from); }

// The host's copy resolves these lazy bits. Their fallbacks would copy first, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace sim
