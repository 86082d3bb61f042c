"""The reasons for which a waiting request is turned away."""

from enum import Enum


class Refusal(Enum):
    """Why a request gets no replica. Routers tell each other by these values, so they never change."""

    FULL = "full"
    LATE = "late"
    GAVE_WAY = "gave way"
    """Under a lasting overload, requests with a tighter objective have left it no time to meet its own."""
    TIMED_OUT = "timed out"
    OUTAGE = "outage"
    LEAVING = "leaving"
    """Its own router is shutting down, and does not wait for flex work that has not started."""
    TURNED_BACK = "turned back"
    """Its own router has found that it should go elsewhere: to another model or revision."""
    UNKNOWN = "unknown"
    """A newer router gave a reason that this one does not know."""

    @classmethod
    def _missing_(cls, value: object) -> "Refusal":
        return cls.UNKNOWN
