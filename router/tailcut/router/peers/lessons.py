"""Shares what is learned of one revision among its routers, so that it outlives any one of them.

- **Costs** are learned only by the router that runs the queue. It sends them to the others, which price
  tenants' usage by them, and one of which will take its place.
- **Lengths** are learned by every router, from its own requests. Each sends the others its calibration and a
  few examples. A router that hears of a later trained model, or has just started, asks for the whole state.

A router speaks on the links that it accepted, and listens on those that it dialled.
"""

import asyncio
import math
from collections.abc import Coroutine

from tailcut.router.peers import messages
from tailcut.router.peers.following import Follower
from tailcut.router.peers.link import Link
from tailcut.router.predict.live import LivePredictor
from tailcut.router.predict.size import Sizes
from tailcut.router.predict.state import Lesson
from tailcut.router.schedule.learned import Learned
from tailcut.router.schedule.scheduler import Scheduler

_EVERY_S = 2.0
_PIECE_BYTES = 128 << 10
_BETWEEN_PIECES_S = 0.002
"""A state has a few MB. Grants share its link, and must not wait behind all of it."""


class Lessons:
    """It listens to the revision's mesh."""

    def __init__(
        self, scheduler: Scheduler, follower: Follower, predictor: LivePredictor, sizes: Sizes
    ) -> None:
        self._scheduler = scheduler
        self._follower = follower
        self._predictor = predictor
        self._sizes = sizes
        self._pupils: set[Link] = set()
        self._told_at = -math.inf
        self._told_answers = 0
        self._teacher: Link | None = None
        """The router whose state is on its way."""
        self._pieces: list[bytes] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def opened(self, link: Link) -> None:
        if not link.is_dialled:
            self._pupils.add(link)
            self._tell([link], self._predictor.lesson(from_the_start=True), of_costs=True)

    def closed(self, link: Link) -> None:
        self._pupils.discard(link)
        if link is self._teacher:
            self._teacher, self._pieces = None, []

    def upkeep(self, now: float, *, is_stable: bool) -> None:
        """A service's revisions have one predictor, whose lessons go over the stable revision's links."""
        if now - self._told_at < _EVERY_S:
            return
        answers, told_answers = self._scheduler.costs.answers, self._told_answers
        self._told_at, self._told_answers = now, answers
        of_costs = self._follower.leader is None and answers != told_answers
        self._tell(list(self._pupils), self._predictor.lesson() if is_stable else None, of_costs=of_costs)

    def _tell(self, pupils: list[Link], lesson: Lesson | None, *, of_costs: bool) -> None:
        if not pupils:
            return
        told: list[messages.Message] = []
        if of_costs and self._scheduler.costs.answers:
            told.append(messages.CostsLearned(Learned.by(self._scheduler)))
        if lesson:
            told.append(messages.LengthsLearned(lesson, self._sizes.fit.state()))
        for link in pupils:
            for message in told:
                link.send(message)

    def heard(self, link: Link, message: messages.Aside) -> None:
        match message:
            case messages.CostsLearned(learned):
                if link is self._follower.leader or learned.costs.answers > self._scheduler.costs.answers:
                    learned.teach(self._scheduler)
            case messages.LengthsLearned(lesson, sizes):
                if sizes.rows > self._sizes.fit.rows:
                    self._sizes.fit.restore(sizes)
                self._take_lesson(link, lesson)
            case messages.TeachMe(with_sample):
                self._start(self._teach(link, with_sample))
            case messages.StatePiece(data, is_last) if link is self._teacher:
                self._pieces.append(data)
                if is_last:
                    self._start(self._learn(b"".join(self._pieces)))

    def _take_lesson(self, link: Link, lesson: Lesson) -> None:
        self._predictor.take_lesson(lesson)
        lacks_sample = self._predictor.lacks_sample_of(lesson)
        if self._teacher is None and (lacks_sample or self._predictor.lacks_model_of(lesson)):
            self._teacher = link
            link.send(messages.TeachMe(lacks_sample))

    async def _teach(self, link: Link, with_sample: bool) -> None:
        state = await self._predictor.state(with_sample=with_sample)
        for start in range(0, len(state), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            link.send(messages.StatePiece(state[start:end], is_last=end >= len(state)))
            await asyncio.sleep(_BETWEEN_PIECES_S)

    async def _learn(self, state: bytes) -> None:
        await self._predictor.take_state(state)
        self._teacher, self._pieces = None, []

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
