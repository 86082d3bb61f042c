"""Which revision of a service is stable, which is wanted, and how far the way from one to the other has gone.

All that it remembers is also in two annotations of the routers' Service, so a restarted operator carries on.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tailcut.core.kube.resources import ENGINE_HASH, LINEUP, POOL_LABEL, Json, annotation, label
from tailcut.core.scaling.budget import Room
from tailcut.core.scaling.pools import Count
from tailcut.core.spec.lineup import Lineup, RevisionRoute, engine_hash
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.section import seconds
from tailcut.core.spec.service import GROUP, Spec
from tailcut.operator.render import names, workersets
from tailcut.operator.render.children import Child, Owner
from tailcut.operator.render.installation import Installation
from tailcut.operator.render.workersets import Build
from tailcut.operator.rollout import running
from tailcut.operator.rollout.groups import Scene
from tailcut.operator.rollout.steps import Group, Progress, Rollout, Side, Step

PROGRESS = f"{GROUP}/rollout"
WILL_WAIT = "no GPU is spare, so the only replica stops first, and requests will wait for its successor"
_STEP_RAISED = "the model cannot start with the default batchTokens, so it starts again with vLLM's own"
_PLACED_WITHIN_S = 12.0
"""Kubernetes gives a freed GPU to a waiting pod within this time. A pod that still waits has no room."""


class News(NamedTuple):
    """What to record as an Event."""

    kind: str
    reason: str
    message: str


class Revisions:
    """Each round, call `follow`, `groups` and `advance`."""

    def __init__(self, owner: Owner, installation: Installation, routers_service: Json | None) -> None:
        self._owner = owner
        self._installation = installation
        stored = routers_service and annotation(routers_service, LINEUP)
        empty = Lineup(service=names.client_service(owner.name), revisions=[])
        self.lineup = Lineup.model_validate_json(stored) if stored else empty
        self.progress = Progress.model_validate_json(
            (routers_service and annotation(routers_service, PROGRESS)) or "{}"
        )
        self.builds: dict[str, Build] = {}
        """How the pods of each group are made, for both revisions."""
        self.state = "done"
        self._followed: object = None
        self._generation = 0
        self._last_leaving_at: float | None = None
        self.news: list[News] = []

    @property
    def stable(self) -> RevisionRoute:
        return self.lineup.revisions[0]

    @property
    def is_rolling(self) -> bool:
        return len(self.lineup.revisions) > 1

    @property
    def is_done(self) -> bool:
        return self.progress.done_generation == self._generation and not self.progress.owed

    @property
    def annotations(self) -> dict[str, str]:
        return {LINEUP: self.lineup.model_dump_json(by_alias=True), PROGRESS: self.progress.model_dump_json()}

    def follow(self, spec: Spec, generation: int, deployments: Mapping[str, Json]) -> bool:
        """Returns whether `self.spec` is new: the spec as its engines run."""
        hashes = sorted((name, annotation(each, ENGINE_HASH)) for name, each in deployments.items())
        seen = generation, spec.engine.api_key_secret, hashes  # an endpoint's keys change no generation
        if seen == self._followed:
            return False
        self._followed, self._generation = seen, generation
        self._want(spec, deployments)
        self.lineup.revisions = self.lineup.revisions or [self.wanted]
        self._line_up(deployments)
        return True

    def _want(self, spec: Spec, deployments: Mapping[str, Json]) -> None:
        """Works out the wanted revision. A pool keeps its Deployment for as long as its engine hash is the
        same."""
        in_lineup = [group for revision in self.lineup.revisions for group in revision.groups.values()]
        self.builds = {n: b for n, b in self.builds.items() if n in in_lineup}
        self.builds |= {name: Build.of(each, spec) for name, each in deployments.items()}
        groups = {}
        for pool in spec.pools:
            hashed, others = engine_hash(spec, pool), [b for b in self.builds.values() if b.pool == pool.name]
            build = next((b for b in others if b.engine_hash == hashed and b.name in deployments), None)
            if build is None:
                known = next((b.name for b in others if b.engine_hash == hashed), None)
                name = known or names.group(self._owner.name, pool.name, hashed if others else "")
                build = self.builds[name] = workersets.build(
                    self._owner, name, spec, pool, self._installation
                )
            groups[pool.name] = build.name
        self.spec = running.as_running(
            spec, {p: deployments[g] for p, g in groups.items() if g in deployments}
        )
        self.wanted = RevisionRoute.of(spec)
        self.wanted.config, self.wanted.groups = RouterConfig.of(self.spec), groups

    def _line_up(self, deployments: Mapping[str, Json]) -> None:
        stable, wanted, progress = self.stable, self.wanted, self.progress
        if wanted.name == stable.name or not progress.has_served:
            if self.is_rolling:
                self.news.append(
                    News("Normal", "RolledBack", f"revision {stable.name} has all the traffic again")
                )
            self._settle(wanted)
            return
        # What is no part of a revision applies to both.
        stable.config.routing = wanted.config.routing
        stable.config.objective, stable.config.pace = wanted.config.objective, wanted.config.pace
        if stable.config.target == wanted.config.target and None not in (stable.adapters, wanted.adapters):
            stable.adapters = wanted.adapters
        if progress.failure and progress.failed_generation == self._generation:
            return
        if progress.newcomer != wanted.name or progress.failure:
            counts = {
                label(deployments[g], POOL_LABEL): deployments[g]
                for g in stable.groups.values()
                if g in deployments
            }
            sizes = {pool: each["spec"]["replicas"] for pool, each in counts.items()} | progress.sizes
            self.progress = Progress(newcomer=wanted.name, sizes=sizes, has_served=True)
            self.lineup.share, self.state = 0.0, "running"
            self.news.append(
                News("Normal", "RolloutStarted", f"from revision {stable.name} to {wanted.name}")
            )
        self.lineup.revisions = [stable, wanted]

    def _settle(self, stable: RevisionRoute, failure: str = "") -> None:
        before = self.progress
        self.lineup.revisions, self.lineup.share, self.state = [stable], 0.0, "done"
        self.progress = Progress(
            sizes=before.sizes,
            has_served=before.has_served,
            owed=before.sizes if before.newcomer else before.owed,
            done_generation=before.done_generation,
        )
        if failure:
            self.progress.failure, self.progress.failed_generation = failure[:900], self._generation

    def fail(self, cause: str) -> None:
        """What was taken from the stable revision comes back with the next `advance`."""
        message = f"revision {self.wanted.name} was stopped, and {self.stable.name} stays. {cause}"
        self.news.append(News("Warning", "RolloutFailed", message[:1000]))
        self._settle(self.stable, message)

    def groups(self, scene: Scene) -> list[Group]:
        found: dict[str, Group] = {}
        sides: tuple[Side, Side] = "old", "new"
        for revision, side in zip(self.lineup.revisions, sides, strict=False):
            for pool in revision.config.pools:
                if (name := revision.groups.get(pool.name, "")) in found:
                    found[name].side = "shared"
                elif name in self.builds:
                    is_own, gpus = pool.target == revision.config.target, self.builds[name].gpus
                    found[name] = Group(name, pool.name, pool.target.weights, gpus, side, is_own, pool.spot)
                    scene.fill_in(found[name], revision, self.stable)
        return list(found.values())

    def workers(self, replicas: Mapping[str, int], scene: Scene) -> list[Child]:
        for name in scene.need_larger_steps & self.builds.keys():
            if (changed := self.builds[name].without_step()) != self.builds[name]:
                self.builds[name] = changed
                self.news.append(News("Normal", "StepRaised", f"{name}: {_STEP_RAISED}"))
        return workersets.workers(self._owner, self.spec, self.builds, replicas, scene.need_larger_steps)

    def held_gpus(self, scene: Scene) -> int:
        """With those of replicas that are leaving, or have been asked for."""
        by_pool = {build.pool: build.gpus for build in self.builds.values()}
        held = sum(by_pool.get(label(replica.pods[0], POOL_LABEL), 0) for replica in scene.of(""))
        for name in scene.deployments.keys() & self.builds.keys():
            present = scene.of(name)
            asked = scene.deployments[name]["spec"]["replicas"] + sum(each.is_leaving for each in present)
            held += max(asked, len(present)) * self.builds[name].gpus
        return held

    def gpus_asked_for(self, scene: Scene) -> int:
        """By the replicas of both revisions, and by the next new one if the rollout waits for room."""
        groups = self.groups(scene)
        waits = self.state in ("no room", "will wait") and not any(group.unplaced for group in groups)
        awaited = max((group.gpus for group in groups if group.side == "new" and waits), default=0)
        return awaited + sum(group.replicas * group.gpus for group in groups)

    def size_of(self, pool: str, scene: Scene) -> int | None:
        """The replicas that a pool has been asked to have. None before it has had any."""
        deployment = scene.deployments.get(self.stable.groups.get(pool, ""))
        return self.progress.sizes.get(pool, deployment["spec"]["replicas"] if deployment else None)

    def advance(self, scene: Scene, sizes: Mapping[str, int], room: Room) -> dict[str, int]:
        """Takes the size that each pool of the spec should have. Returns the replicas of each group."""
        groups, within_s = self.groups(scene), seconds(self.spec.rollout.ready_within)
        sizes = {group.pool: self.size_of(group.pool, scene) or 0 for group in groups} | dict(sizes)
        self.progress.has_served |= any(group.serving for group in groups if group.side != "new")
        if self.is_rolling and (cause := scene.failure_of(self.wanted, self.stable, within_s)):
            self.fail(cause)
        if self.is_rolling and not scene.signals.reports:  # nothing would show how it goes
            return {g.name: sizes[g.pool] if g.side == "shared" else g.replicas for g in groups}
        if self.is_rolling:
            rollout = Rollout(groups, sizes, self.spec.rollout.canary_percent, self.progress)
            step = rollout.step(room, scene.now)
            self._take(step)
            if self.is_rolling:
                return step.replicas
        return self._settled(groups, scene, sizes, room.spare)

    def _settled(
        self, groups: list[Group], scene: Scene, sizes: dict[str, int], spare_gpus: float
    ) -> dict[str, int]:
        """The replicas of each group when no rollout runs. After one, a budget's GPUs are free only once the
        other revision's pods have gone."""
        replicas = {name: sizes[pool] for pool, name in self.stable.groups.items() if name in self.builds}
        own = [group for group in groups if group.name in replicas]
        if not self.progress.sizes or all(group.replicas == replicas[group.name] for group in own):
            self.progress.sizes = {}
            return replicas
        self.progress.sizes = sizes
        needed = sum(max(0, replicas[group.name] - group.replicas) * group.gpus for group in own)
        if self._is_draining(scene) and needed > spare_gpus:
            return {group.name: min(group.replicas, replicas[group.name]) for group in own}
        return replicas

    def _is_draining(self, scene: Scene) -> bool:
        """Whether GPUs are about to be freed."""
        has_other_groups = bool(scene.deployments.keys() - set(self.stable.groups.values()))
        return has_other_groups or any(replica.is_leaving for replica in scene.replicas)

    def note_counts(self, counts: Mapping[str, Count], scene: Scene) -> None:
        """Records when a start, an edit or the end of a rollout has brought all of its replicas."""
        if self._last_leaving_at is None or self._is_draining(scene):
            self._last_leaving_at = scene.now
        has_all_room = scene.now - self._last_leaving_at > _PLACED_WITHIN_S
        for pool in self.spec.pools:
            count = counts[pool.name]
            can_have = count.replicas - (count.stuck if has_all_room else 0)
            # A spot pool's peers may stand in for its minimum.
            serving = [peer for peer in self.spec.pools if peer.is_peer_of(pool)] if pool.spot else [pool]
            has_minimum = sum(counts[each.name].ready for each in serving) >= pool.min_replicas
            if not has_minimum or count.ready < min(can_have, self.progress.owed.get(pool.name, 0)):
                return
        if not self.is_rolling:
            self.progress.owed, self.progress.done_generation = {}, self._generation

    def _take(self, step: Step) -> None:
        before, self.state, self.lineup.share = self.state, step.state, step.share
        if step.state == "done":
            ended = [name for name in self.stable.names if name not in self.wanted.names]
            gone = f"; no longer served: {', '.join(ended)}" * bool(ended)
            self.news.append(News("Normal", "RolloutDone", f"revision {self.wanted.name} is stable{gone}"))
            self._settle(self.wanted)
        elif step.state != before and step.state == "held":
            self.news.append(
                News("Normal", "RolloutHeld", f"revision {self.wanted.name} has {step.share:.0%}")
            )
        elif step.state != before and step.state == "will wait":
            self.news.append(News("Warning", "RequestsWillWait", WILL_WAIT))
