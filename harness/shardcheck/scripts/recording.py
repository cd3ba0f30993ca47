"""The reference's side of a comparison: it writes each step down."""

import torch

from shardcheck.compat import tensors
from shardcheck.oracle import randomness, shards
from shardcheck.parity.optimizers import settings_of
from shardcheck.protocol.scripts import Compared
from shardcheck.scripts.hooks import Step, Update
from shardcheck.scripts.models import Held
from shardcheck.scripts.observing import MOST_ELEMENTS, Observer


class Recording(Observer):
    """Saves a `Record` as each step ends."""

    def began(self, step: Step) -> None:
        super().began(step)
        self.draws.masks = self._draw_mask
        self._dropped = 0

    def _draw_mask(self, input: torch.Tensor, draw: randomness.Draw) -> torch.Tensor:
        values = shards.local_shard(input)["values"]
        if tensors.in_backward():  # A checkpoint's recomputation must get the same mask again.
            earlier = (kept for seen, kept in self.seen.masks[::-1] if seen.equal(values))
            kept = next(earlier, torch.ones_like(values, dtype=torch.bool))
        else:
            randomness.seed_host(
                (self.step.number * 10**4 + self.world.rank) * 10**6 + self._dropped
            )
            kept = randomness.draw_mask(values, draw)
            self._dropped += values.numel()
            if self._dropped <= MOST_ELEMENTS:
                self.seen.masks.append([values, kept])
        mask = torch.ones_like(input, dtype=torch.bool)
        shards.local(mask).copy_(kept)
        return mask

    def found(self, held: list[Held]) -> None:
        super().found(held)
        for each in held:
            self.seen.shapes[each.name] = list(each.shape)
            self.seen.start[each.name] = each.piece().of(each.tensor)

    def before(self, update: Update) -> None:
        super().before(update)
        gradients = {t: shards.settled_gradient(t) for t in update.groups}
        for each in update.held:
            self.seen.settings[each.name] = settings_of(update.groups[each.tensor])
            if (gradient := gradients[each.tensor]) is not None:
                self.seen.gradients[each.name] = each.piece().of(gradient)

    def after(self, update: Update) -> None:
        for each in update.held:
            self.seen.updated[each.name] = each.piece().of(each.tensor)

    def ended(self) -> None:
        self.seen.draws, self.seen.shuffles = dict(self.draws.counts), self.draws.shuffles
        self.seen.save(self.request.folder, self.step.number, self.world.rank)
        is_too_large = self._dropped > MOST_ELEMENTS
        self.reporter.send(Compared(self.step.number, dropout="lost" if is_too_large else ""))
