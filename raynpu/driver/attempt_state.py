"""What the ranks of one attempt have reported."""

import uuid
from dataclasses import dataclass, field

from raynpu.checkpoint.index import Index
from raynpu.distributed.rank_info import RankInfo
from raynpu.training import messages


@dataclass
class AttemptState:
    ranks: list[RankInfo]
    tag: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    unannounced: list[tuple[RankInfo, messages.Started]] = field(default_factory=list)
    resumed: messages.Resumed | None = None
    training: messages.Training | None = None
    index: Index = field(default_factory=dict)
    reached: int | None = None
