"""The ways in which code names CUDA and NCCL. A test's name starts with its outcome."""

import io
from unittest import mock

import torch
import torch.distributed as dist
from bases import TwoRanks, total
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.common_utils import TestCase

KIND = "sim" if hasattr(torch, "sim") else "cpu"


class Devices(TestCase):
    def test_passed_tensors_and_modules(self):
        x = torch.ones(2)
        made = [
            x.cuda(),
            x.cuda(0, non_blocking=False),
            x.to("cuda:1"),
            x.to(0),
            x.to(device="cuda", dtype=torch.int8),
            x.to(torch.device("cuda", 0)),
            x.new_zeros(2, device="cuda"),
            torch.randn(2, device=torch.cuda.current_device()),
            torch.zeros_like(x, device="cuda"),
            torch.cuda.FloatTensor([1]),
            torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
            nn.Linear(2, 2, device="cuda").weight,
            nn.Linear(2, 2).cuda().weight,
            nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
        ]
        with torch.device("cuda"):
            made.append(torch.ones(2))

        self.assertEqual([t.device.type for t in made], [KIND] * len(made))
        self.assertTrue(all(t.is_cuda and isinstance(t.device, torch.device) for t in made))

    def test_passed_an_expected_name(self):
        self.assertEqual(f"on {torch.ones(1, device='cuda:1').device}", "on cuda:1")
        self.assertNotEqual("meta", "cuda")

    def test_passed_other_devices_are_kept(self):
        x = torch.ones(2, device="cuda")

        self.assertEqual([x.cpu().device.type, x.to("meta").device.type], ["cpu", "meta"])

    def test_passed_loading_and_autocast(self):
        torch.save(torch.ones(2, 2), file := io.BytesIO())
        x = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")

        with torch.autocast("cuda", torch.bfloat16):
            self.assertEqual(((x @ x).dtype, x.device.type), (torch.bfloat16, KIND))

    def test_passed_streams_and_events(self):
        x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.assertEqual(torch.cuda.current_stream(), side)
            x.add_(1).record_stream(side)
        torch.cuda.current_stream().wait_event(side.record_event())
        torch.cuda.synchronize()

        self.assertEqual(x.tolist(), [2, 2])

    def test_passed_seeds(self):
        draws = []
        for seed in (1, 1, 2):
            torch.cuda.manual_seed(seed)
            draws.append(torch.rand(1, device="cuda").item())

        self.assertTrue(draws[0] == draws[1] != draws[2])

    def test_passed_scripted_and_compiled(self):
        def function(x):
            return x + torch.ones(2, device=x.device).to(x.dtype)

        x = torch.ones(2, device="cuda")

        for made in torch.jit.script(function), torch.compile(function, backend="aot_eager"):
            self.assertEqual(made(x).tolist(), [2, 2])

    def test_passed_a_mock_holds(self):
        torch.ones(1).cuda()
        with mock.patch("torch.cuda.is_available", return_value=False):
            self.assertFalse(torch.cuda.is_available())
        self.assertTrue(torch.cuda.is_available())

    def test_skipped_a_wrapped_refusal(self):
        try:
            torch.cuda.memory_snapshot()
        except Exception as error:
            raise RuntimeError("the step failed") from error

    def test_skipped_a_binding_of_cudas(self):
        torch._C._cuda_noSuchFunction()

    def test_skipped_a_kernel_for_cuda_alone(self):
        library = torch.library.Library("acme", "FRAGMENT")
        library.define("fused(Tensor x) -> Tensor")
        library.impl("fused", torch.sin, "CUDA")

        torch.ops.acme.fused(torch.ones(1).cuda())


class Groups(TwoRanks):
    def test_skipped_in_a_group_that_is_then_ended(self):
        self.join()
        torch._C._nccl_noSuchFunction()

    def test_passed_groups_and_meshes(self):
        self.join("cpu:gloo,cuda:nccl")
        dist.barrier(dist.new_group([0, 1], backend="nccl"), device_ids=[self.rank])

        self.assertEqual((total(1), total(1, "cpu")), (2, 2))
        self.assertEqual(init_device_mesh("cuda", (2,)).device_type, KIND)

    def test_passed_ddp(self):
        self.join()
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[self.rank])

        model(torch.tensor([2.0 * self.rank]).cuda()).backward()

        self.assertEqual(model.module.weight.grad.item(), 1)

    def test_skipped_nccls_own_group(self):
        self.join()
        dist.ProcessGroupNCCL(None, 0, 1)
