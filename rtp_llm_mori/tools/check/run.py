"""What every rank does in a check, in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.formats import BF16, FORMATS_BY_NAME, Format
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import choose, runnable_cases
from rtp_llm_mori.tools.check import environment
from rtp_llm_mori.tools.check.outcome import from_all_ranks
from rtp_llm_mori.tools.check.report import Printer, Report
from rtp_llm_mori.tools.check.trials import Trials
from rtp_llm_mori.utils.versions import libraries

CAPACITIES = (256, 64, 32, 1)
EXPERTS_PER_RANK, MAX_SLOTS = 8, 4  # few slots, so that losing one shows above FP4's rounding
WIDTHS = {"cpu": (256, 256), "cuda": (4096, 512)}  # hidden and intermediate


def run_check(
    options: dict[str, Any], formats: Sequence[str] | None, model: str | None, device: torch.device, printer: Printer
) -> Report:
    """Collective. `options` are `MoeConfig` fields. Only rank 0's report has the model's logits."""
    options = options | {"fake_balance_expert": False}
    # A capacity that the user set is the one that matters. The largest goes first, since MoRI's heap cannot grow.
    asked = MoeConfig.from_env(**options).max_tokens_per_rank
    own = [asked] if "max_tokens_per_rank" in options or asked != MoeConfig().max_tokens_per_rank else []
    capacities = sorted({*CAPACITIES, *own}, reverse=True)

    if model:
        from rtp_llm_mori.tools.check.logits import ShardedRun  # Transformers takes seconds to import

        sharded = ShardedRun.of(model, options, device)
        cases = list({(case.format, case.has_bias): case for case, _ in sharded.layers}.values())
    else:
        cases = _random_cases(options, _formats(formats), device)
    devices, verdicts = from_all_ranks(environment.Device.of(cases[0])), list(map(environment.Verdicts.of, cases))
    report = Report(devices, libraries(), environment.environment(), cases[0].config.to_dict(), verdicts)
    printer.environment(report)
    for case in cases:
        _try_pairs(case, capacities, report, printer)
    if model and cases[0].placement.rank == 0:
        printer.say(f"Mean relative error of {model}'s logits against one rank's")
        report.logits = sharded.against_one_rank()
        printer.say(f"  {report.logits.strategy} | {report.logits.capacity}: ", end="")
        printer.outcome(report.logits)
        printer.say()
    printer.summary(report)
    return report


def _formats(names: Sequence[str] | None) -> list[Format]:
    if names:
        return [FORMATS_BY_NAME[name] for name in dict.fromkeys(names)]
    return [BF16, *sorted((it for it in FORMATS_BY_NAME.values() if it.quantized), key=lambda it: -it.bits)]


def _random_cases(options: dict[str, Any], formats: Sequence[Format], device: torch.device) -> list[LayerSpec]:
    hidden, inner = WIDTHS[device.type]
    experts = options.get("expert_num", EXPERTS_PER_RANK * dist.get_world_size())
    shape = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "expert_num": experts,
        "moe_k": min(MAX_SLOTS, experts),
    }
    config = MoeConfig.from_env(**shape | options)
    with FusedMoeFactory(config) as factory:
        shapes_only = (RandomLayer(config, format, device).weights([]) for format in formats)
        return [factory.case(each.checked(0, config.hidden_size, config.intermediate_size)) for each in shapes_only]


def _try_pairs(case: LayerSpec, capacities: Sequence[int], report: Report, printer: Printer) -> None:
    pairs = runnable_cases(case)
    # A pair that only some ranks can use would leave them waiting for the others.
    everyone = from_all_ranks([f"{pair.config.router} + {pair.config.executor}" for pair in pairs])
    if len(set(map(tuple, everyone))) > 1:
        usable = "; ".join(f"rank {rank} can use {theirs}" for rank, theirs in enumerate(everyone))
        raise ValueError(f"ranks differ in cards or libraries: for {case.format.name}, {usable}")
    if not pairs:
        return
    layer = RandomLayer(case.config, case.format, case.hardware.device, case.has_bias)
    trials = Trials(layer, case.placement, capacities)
    for pair in pairs:
        printer.say(f"  {case.format.name} on {choose(pair)}", end="")
        for capacity in capacities:
            printer.say(f" | {capacity}: ", end="")
            report.trials.append(trials.run(replace(pair, config=pair.config.replace(max_tokens_per_rank=capacity))))
            printer.outcome(report.trials[-1])
        printer.say()
