"""What an operator's contract leaves open, so that a right device may differ from the host."""

from typing import Any

import torch

from shardcheck.compat import dispatch
from shardcheck.triage.attention import attention
from shardcheck.triage.calls import HOST, OperatorCall, Results, results_of


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


_NO_VALUES = _aten("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_
    set_ is_set_to is_same_size record_stream is_pinned _pin_memory _unsafe_view _lazy_clone
    _has_compatible_shallow_copy_type _efficientzerotensor _assert_async
""")
COPIES = _aten("""
    _to_copy copy_ _foreach_copy_ clone cat stack _chunk_cat split_with_sizes_copy index
    index_select gather embedding
""")
"""The operators that do no arithmetic but a cast, and so must be exact."""
_BY_OFFSET = _aten("as_strided_copy as_strided_scatter")
_WITH_SCRATCH = _aten("""
    _embedding_bag _embedding_bag_forward_only _ctc_loss log_sigmoid_forward nll_loss_forward
    nll_loss2d_forward multilabel_margin_loss_forward
""")
"""The operators of which only the first output is the same on all devices."""
_FROM_SCRATCH = _aten("""
    _embedding_bag_backward _embedding_bag_dense_backward _ctc_loss_backward log_sigmoid_backward
""")
_MANY_ANSWERS = _aten("""
    _linalg_svd _linalg_eigh linalg_eig linalg_eigvals linalg_qr geqrf linalg_lu linalg_lu_factor_ex
    linalg_ldl_factor_ex linalg_lstsq _linalg_det _linalg_slogdet _linalg_solve_ex _unique _unique2
""")
_PICKS = _aten("max min argmax argmin sort topk kthvalue median nanmedian mode cummax cummin")
_POOLS = _aten("""
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
""")
_SCATTERS = _aten("scatter scatter_ index_copy index_copy_ index_put index_put_ _index_put_impl_")


def has_values(op: dispatch.Operator) -> bool:
    """Whether an operator computes values, and does not only allocate or view."""
    is_a_view = op.is_view or torch.Tag.inplace_view in op.tags
    return not (is_a_view or dispatch.name_of(op) in _NO_VALUES)


def is_attention(call: OperatorCall) -> bool:
    return call.name.startswith("aten._scaled_dot_product") and call.get("query") is not None


def why_open(call: OperatorCall) -> str:
    """Why its results may be any of many, if they may."""
    if is_attention(call):
        is_uneven = call.get("is_causal") and call.get("query").size(-2) != call.get("key").size(-2)
        if is_uneven or torch.version.hip:
            return "kernels differ in their conventions"
        return "random" if call.get("dropout_p") else ""
    if torch.Tag.nondeterministic_seeded in call.op.tags:
        return "random"
    if call.name in _MANY_ANSWERS | _FROM_SCRATCH | _BY_OFFSET:
        return "it has several right answers"
    if call.name in _SCATTERS and not call.get("accumulate") and _writes_twice(call):
        return "it writes one element twice"
    return ""


def _writes_twice(call: OperatorCall) -> bool:
    target, index = call.get("self"), call.get("index")
    places = torch.arange(target.numel(), device=HOST).view(target.shape)
    try:
        if index is None:
            written = torch.ops.aten.index(places, call.get("indices"))
        else:
            pick = torch.index_select if "index_copy" in call.name else torch.gather
            written = pick(places, call.get("dim"), index)
    except (RuntimeError, IndexError):  # So will the operator, on the host.
        return False
    sources = [call.get(name) for name in ("src", "source", "values")]
    is_one_value = not any(each is not None and each.numel() > 1 for each in sources)
    return not is_one_value and len(written.unique()) < written.numel()


def on_host(call: OperatorCall, is_wide: bool = False) -> Results:
    arguments = call.placed(HOST, is_wide)
    output = attention(**arguments) if is_attention(call) else call.invoke(call.op, arguments)
    return results_of(output, arguments)


def settled(call: OperatorCall, results: Results) -> Results:
    """Returns the results that can be compared.

    Scratch space is left out, and an index becomes the value that it picks, since ties may go
    either way.
    """
    is_unused = call.name == "aten.native_batch_norm" and not call.get("training")
    if is_unused or call.name in _WITH_SCRATCH:
        return {k: v for k, v in results.items() if k == "result[0]" or k in call.arguments}
    if (mask := call.get("output_mask") or call.get("grad_input_mask")) is not None:
        unwanted = {f"result[{at}]" for at, is_wanted in enumerate(mask) if not is_wanted}
        return {label: value for label, value in results.items() if label not in unwanted}
    if call.name not in _PICKS | _POOLS or not call.get("self").ndim:
        return results
    has_indices = "arg" in call.name or len(results) > 2
    last = (
        "indices" if "indices" in results else "result[1]" if "result[1]" in results else "result"
    )
    if has_indices and last in results and results[last].dtype == torch.int64:
        results = results | {last: _picked(call, results[last])}
    if call.name == "aten.topk" and not call.get("sorted"):
        return {label: value.sort(call.get("dim"))[0] for label, value in results.items()}
    return results


def _picked(call: OperatorCall, indices: torch.Tensor) -> torch.Tensor:
    """An index that is out of range stays, and so differs from any value."""
    values: Any = call.get("self")
    dim, shape = call.get("dim"), indices.shape
    if call.name in _POOLS or dim is None:
        first = 0 if dim is None and call.name in _PICKS else -2 if "2d" in call.name else -3
        values, indices, dim = values.flatten(first), indices.flatten(first), -1
    elif indices.ndim < values.ndim:
        indices = indices.unsqueeze(dim)
    try:
        return values.gather(dim, indices).view(shape)  # type: ignore[no-any-return]
    except RuntimeError:
        return indices.view(shape).to(values.dtype)
