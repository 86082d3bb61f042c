"""Looks at a service's workers, and does to their pods what their Deployments would not."""

import time
from collections.abc import Mapping

from tailcut.core.kube import resources
from tailcut.core.kube.client import Kube
from tailcut.core.kube.resources import COMPONENT_LABEL, POOL_LABEL, RANK_LABEL, Json, label
from tailcut.core.spec.service import Spec
from tailcut.operator.cluster import podstates
from tailcut.operator.cluster.cache import Cache
from tailcut.operator.cluster.causes import Causes
from tailcut.operator.cluster.neighbours import Neighbours
from tailcut.operator.cluster.nodesizes import NodeSizes
from tailcut.operator.cluster.podwriter import PodWriter
from tailcut.operator.cluster.replicas import Replica, replicas_of
from tailcut.operator.cluster.restarts import Restarts
from tailcut.operator.cluster.signals import Signals
from tailcut.operator.render import names, workersets
from tailcut.operator.render.children import Child, Owner
from tailcut.operator.render.workersets import Build
from tailcut.operator.rollout.groups import Scene
from tailcut.operator.rollout.revisions import News
from tailcut.operator.spanning import BROKEN_GRACE_S, HUNG_GRACE_S, Spanning, may_still_answer

_USUAL_NODE_GPUS = 8


def _advice_if_too_wide(asked: int, most: int) -> str | None:
    """`most` is the GPUs of the largest node, or 0 where that is not known."""
    if asked <= (most or _USUAL_NODE_GPUS):
        return None
    has = f"the largest node has {most}" if most else f"few nodes have over {_USUAL_NODE_GPUS}"
    return f"A pod asks for {asked} GPUs, and {has}: set engine.nodes to spread a replica."


class Workers:
    """One service's."""

    def __init__(
        self, kube: Kube, cache: Cache, neighbours: Neighbours, owner: Owner, signals: Signals
    ) -> None:
        self._cache = cache
        self._neighbours = neighbours
        self._owner = owner
        self._signals = signals
        self._key = owner.namespace, names.client_service(owner.name)
        self._pods = PodWriter(kube, cache)
        self._causes = Causes(kube)
        self._node_sizes = NodeSizes(kube)
        self._restarts = Restarts()
        self._spanning = Spanning(owner.namespace)

    @property
    def deployments(self) -> dict[str, Json]:
        """One for each group. Those of followers are left out."""
        every = self._cache.of(resources.DEPLOYMENTS, self._key)
        return {
            name: workersets.at_full_size(each) for name, each in every.items() if label(each, POOL_LABEL)
        }

    async def look(self, spec: Spec, builds: Mapping[str, Build]) -> Scene:
        listed, now = list(self._cache.of(resources.PODS, self._key).values()), time.time()
        ended = [pod for pod in listed if podstates.has_ended(pod) and not podstates.is_leaving(pod)]
        ended.sort(key=lambda pod: pod["metadata"].get("creationTimestamp", ""))
        present = [
            pod
            for pod in listed
            if label(pod, COMPONENT_LABEL) == "worker" and podstates.is_present(pod, now)
        ]
        groups, every = self.deployments, list(self._cache.of(resources.DEPLOYMENTS, self._key).values())
        replicas = replicas_of(await self._causes.explain(present), groups, every)
        serving = {each.group for each in replicas if each.is_ready}
        refusing = [each for each in replicas if each.has_refused_our_step and each.group not in serving]
        return Scene(
            deployments=groups,
            replicas=[each for each in replicas if each not in refusing],
            ended=ended,
            setbacks=self._spanning.setbacks,
            too_wide=await self._too_wide(replicas, spec, builds),
            need_larger_steps=frozenset(each.group for each in refusing if not each.is_leaving),
            signals=self._signals,
            now=now,
        )

    async def _too_wide(
        self, replicas: list[Replica], spec: Spec, builds: Mapping[str, Build]
    ) -> dict[str, str]:
        found, pools = {}, {pool.name: pool for pool in spec.pools}
        short = {each.group for each in replicas if (each.problem or ("",))[0] == "GPUShortage"}
        for build in (builds[name] for name in short & builds.keys() if builds[name].pool in pools):
            if (asked := build.gpus // build.nodes) > 1:
                most = await self._node_sizes.most(spec.engine_of(pools[build.pool]).gpu_name)
                if advice := _advice_if_too_wide(asked, most):
                    found[build.name] = advice
        return found

    async def keep_whole(self, scene: Scene) -> list[News]:
        """Does what `spanning.py` decides for replicas across nodes."""
        sizes = {name: each["spec"]["replicas"] for name, each in scene.deployments.items()}
        self._spanning.forget_recovered(scene.replicas, sizes, scene.now)
        own = self._spanning.waiting(scene.replicas, scene.now)
        self._neighbours.waiting[self._owner.namespace, self._owner.name] = own
        everyone = [each for waiting in self._neighbours.waiting.values() for each in waiting]
        news = []
        for replica, problem, grace_s in self._spanning.review(
            scene.replicas, scene.ended, everyone, scene.now
        ):
            await self._pods.delete(replica.pods[0], grace_s)
            news.append(News("Warning", "ReplicaReplaced", ": ".join(problem)[:1000]))
        for replica in self._spanning.forming(scene.replicas, scene.now):
            if replica.has_all_pods:
                await self._pods.admit(replica)
        return news

    async def followers(self, scene: Scene, builds: Mapping[str, Build]) -> tuple[list[Child], set[str]]:
        """The children to write for followers, and the names of those to keep as they are. The pods of all
        other followers have nothing left to finish, and are ended."""
        forming = self._spanning.forming(scene.replicas, scene.now)
        children, kept = [], set()
        for replica in scene.replicas:
            if replica in forming and replica.group in builds:
                children += workersets.followers(self._owner, builds[replica.group], replica.identity)
            elif replica.followers and (not replica.is_leaving or may_still_answer(replica)):
                name = names.replica(self._owner.name, label(replica.pods[0], POOL_LABEL), replica.identity)
                # A follower that leaves first would be made again, for a leader that it cannot join.
                ranks = {label(pod, RANK_LABEL) for pod in replica.followers}
                gone = {label(pod, RANK_LABEL) for pod in replica.followers if podstates.is_leaving(pod)}
                kept |= {name, *(f"{name}-{rank}" for rank in ranks - gone)}
            else:
                for pod in replica.followers:
                    await self._pods.delete(pod, BROKEN_GRACE_S)
        return children, kept

    def most_leaders(self, scene: Scene, builds: Mapping[str, Build]) -> dict[str, int]:
        """For each group whose replicas span nodes, how many its Deployment may have just now."""
        spanning = (name for name, build in builds.items() if build.follower)
        return {name: self._spanning.most_leaders(name, scene.staying(name), scene.now) for name in spanning}

    async def rank(self, scene: Scene, group: str, replicas: int) -> None:
        """Call it before a group shrinks to that many replicas, so that the emptiest leave."""
        staying = scene.staying(group)
        is_a_choice = sum(each.is_ready for each in staying) > replicas or any(
            each.nodes > 1 for each in staying
        )
        if 0 < replicas < len(staying) and is_a_choice:
            await self._pods.rank(staying, self._signals.in_use, scene.now)

    async def restart(self, scene: Scene, url: str) -> list[News]:
        """For an engine that has hung. Nothing is left to drain, since routers have moved its requests."""
        for replica in scene.replicas:
            is_it = replica.is_ready and replica.url == url and not replica.is_leaving
            if is_it and self._restarts.is_due(time.monotonic()):
                self._restarts.made(time.monotonic())
                await self._pods.delete(replica.pods[0], HUNG_GRACE_S)
                return [News("Warning", "Restarted", f"pod {replica.name} had stopped generating")]
        return []
