"""A user's own `unittest.TestCase`, with the `world` marker."""


def test_it_runs_on_every_rank_and_keeps_unittests_meanings(project):
    project.tests(
        """
        import unittest

        @pytest.mark.world(size=2)
        class Marked(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.one = torch.ones(1)
            def setUp(self): self.total = self.one * self.world.rank
            @pytest.mark.world(size=[1, 2])
            def test_sum(self):
                dist.all_reduce(self.total)
                self.assertEqual(self.total.item(), self.world.size - 1)
            def test_argument(self, world): self.assertIs(world, self.world)
            @unittest.skip("not today")
            def test_decorated(self): raise AssertionError
            def test_skips(self): self.skipTest("not here")
            @unittest.expectedFailure
            def test_known(self): self.assertEqual(self.world.rank, 0)
            def test_wrong(self):
                self.assertEqual(self.world.rank, 0)  # differs
                dist.barrier()
            def test_subtest(self):
                for n in range(2):
                    with self.subTest(n=n): self.assertLess(n + self.world.rank, 2)

        class Unmarked(unittest.TestCase):
            def test_plain(self): self.assertFalse(shardcheck.on_rank())
        """
    )

    run = project.pytest()

    assert run.outcomes() == {
        "test_sum[cpu-ws1]": "passed",
        "test_sum[cpu-ws2]": "passed",
        "test_argument[cpu-ws2]": "passed",
        "test_decorated[cpu-ws2]": "skipped",
        "test_skips[cpu-ws2]": "skipped",
        "test_known[cpu-ws2]": "xfailed",
        "test_wrong[cpu-ws2]": "failed",
        "test_subtest[cpu-ws2]": "failed",
        "test_plain": "passed",
    }, run.output
    assert run["test_wrong"].message.startswith(
        f"rank 1 of 2 failed first, at {project.line('# differs')}"
    )
