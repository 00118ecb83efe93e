"""The counts of raynpu and its peers, and the bars on them. They are counts, and no speeds on Ascend."""

import torch

from benchmarks.contest import verdict
from benchmarks.counting import works
from benchmarks.counting.runs import OURS, counts_of
from benchmarks.counting.works import MICRO_BATCH, MICRO_BATCHES, RANKS
from benchmarks.peers.common import language_model

_COLUMNS = ("waits", "operators", "operator_mb", "on_cpu", "on_ai_cpu", "host_copies")
_COLUMNS += ("collectives", "early_collectives", "sent_mb", "peak_mb")
_LOOP = "plain loop"
_SWIFT = "ms-swift"
_VEOMNI = "VeOmni"


def counts(rounds):
    """Counts do not vary, so there is one round."""
    beside_ascend_peers = (
        ("Qwen3 under DDP", works.DENSE, [_SWIFT]),
        ("Qwen3 under ZeRO-2", works.ZERO, [_SWIFT]),
        ("Qwen3 under FSDP", works.FSDP, [_SWIFT, _VEOMNI]),
        ("Qwen3-MoE with its experts divided", works.MIXTURE, [_VEOMNI]),
    )
    for title, work, peers in beside_ascend_peers:
        own, best = _table(title, work, peers)
        yield verdict("waits", own["waits"], 1 if work in (works.DENSE, works.FSDP) else best["waits"])
        for name in ("operators", "operator_mb", "peak_mb"):
            yield verdict(f"{name} over the better peer's", own[name] / best[name], 0.8)
        yield from _for_any_work(own, work)
        if work.engine == "experts":
            yield verdict("share of the all-to-all's bytes that starts late", 1 - own["early_all_to_all_share"], 0.2)

    own, _ = _table("LoRA under DDP", works.LORA, [_SWIFT])
    yield from _for_any_work(own, works.LORA)

    own, best = _table("DeepLabV3+ with SyncBN", works.DEEPLAB, [_LOOP])
    for name in ("operators", "collectives"):
        yield verdict(name, own[name], best[name])
    yield verdict("waits", own["waits"], 1)
    yield from _for_any_work(own, works.DEEPLAB)


def _table(title, work, peers):
    """Returns raynpu's counts, and for each count the least among the peers."""
    print(f"\n{title}\n  {'':16}{''.join(f'{name:>{len(name) + 3}}' for name in _COLUMNS)}")
    rows = []
    for contestant in (OURS, *peers):
        rows.append(row := counts_of(contestant, work))
        cells = "".join(f"{row[name]:>{len(name) + 3},.{1 if name == 'sent_mb' else 0}f}" for name in _COLUMNS)
        print(f"  {contestant:16}{cells}  {' '.join([*row['cpu'], *row['ai_cpu']])}", flush=True)
    return rows[0], {name: min(row[name] for row in rows[1:]) for name in _COLUMNS}


def _for_any_work(own, work):
    yield verdict("operators on the CPU or the AI CPU", own["on_cpu"] + own["on_ai_cpu"], 0)
    yield verdict("bytes sent over the least", own["sent_mb"] * 2**20 / least_bytes(work), 1.05)


def least_bytes(work):
    """What a rank must send in a step. Weights and activations travel in bf16, and gradients in fp32 but for ZeRO's."""
    to_others = 1 - 1 / RANKS
    with torch.device("meta"):
        if work.family == "deeplabv3plus":
            return to_others * _of_deeplab()
        model = language_model(work)
    whole = model.num_parameters()
    layers = model.model.layers
    if work.lora:
        linears = [module for module in layers.modules() if isinstance(module, torch.nn.Linear)]
        return to_others * 2 * 4 * works.LORA_RANK * sum(each.in_features + each.out_features for each in linears)
    if work.engine == "ddp":
        return to_others * 2 * 4 * whole
    if work.engine == "zero2":
        return to_others * 2 * whole * (MICRO_BATCHES + 1)
    # A layer is gathered for each pass. The rest stays gathered between the two, and experts never move.
    in_experts = sum(weight.numel() for name, weight in layers.named_parameters() if ".experts." in name)
    in_layers = sum(weight.numel() for weight in layers.parameters()) - in_experts
    choices = MICRO_BATCH * work.length * work.model.get("num_experts_per_tok", 0)
    rows = 4 * len(layers) * choices * work.model["hidden_size"]
    return to_others * MICRO_BATCHES * ((2 + 4) * (whole - in_experts) + 2 * in_layers + 2 * rows)


def _of_deeplab():
    from segmentation_models_pytorch import DeepLabV3Plus

    model = DeepLabV3Plus("tu-resnet50", encoder_weights=None)
    channels = sum(module.num_features for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d))
    # Two statistics of each channel are gathered, and two sums all-reduced.
    return 4 * (2 * sum(weight.numel() for weight in model.parameters()) + MICRO_BATCHES * 2 * channels * (RANKS + 2))
