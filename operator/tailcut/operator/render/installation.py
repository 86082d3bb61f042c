"""What the chart's values decide for every service."""

from dataclasses import dataclass

from tailcut.core.errors import InputError
from tailcut.core.spec.engine import PodSettings
from tailcut.core.spec.service import Spec


@dataclass(frozen=True)
class Installation:
    """Default images, and what users of the cluster may not set."""

    image: str
    torch_image: str
    vllm_image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    custom_images: bool = True
    pod_templates: bool = True
    assigns_users: bool = False
    """The cluster chooses pods' users, as OpenShift does. It refuses a pod that names its own user or
    group."""
    any_host: str = "::"
    """What vLLM and Tailcut's engines listen on, which is both families wherever the kernel has both."""
    own_family_host: str = "0.0.0.0"
    """What other engines listen on. They may take :: to mean IPv6 alone."""

    def check(self, spec: Spec) -> None:
        engines, pods = (
            [spec.engine_of(pool) for pool in spec.pools],
            [spec.pod_of(pool) for pool in spec.pools],
        )
        if not self.custom_images and any(engine.image or engine.command for engine in engines):
            raise InputError("this installation forbids engine.image and engine.command (allow.customImages)")
        self.check_pods(*pods, spec.router.pod)
        if spec.engine.type == "custom" and not all(engine.image for engine in engines):
            raise InputError("a custom engine needs engine.image")

    def check_pods(self, *pods: PodSettings | None) -> None:
        if not self.pod_templates and any(pod and pod.template for pod in pods):
            raise InputError("this installation forbids pod.template (allow.podTemplates)")
