"""What every rank does in a check, in order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.formats import BF16, FORMATS_BY_NAME, Format
from rtp_llm_mori.formats.base import expert_shapes
from rtp_llm_mori.measure.memory import require_room
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import choose, runnable_cases
from rtp_llm_mori.tools.check import environment
from rtp_llm_mori.tools.check.features import PLAIN, features
from rtp_llm_mori.tools.check.outcome import from_all_ranks
from rtp_llm_mori.tools.check.report import Printer, Report
from rtp_llm_mori.tools.check.timings import PREFILL_TOKENS, time_pair
from rtp_llm_mori.tools.check.trials import Trials, feature_trial
from rtp_llm_mori.utils.versions import libraries

CAPACITIES = (256, 64, 32, 1)
FEATURE_CAPACITY = 32
EXPERTS_PER_RANK, MAX_SLOTS = 8, 4  # few slots, so that losing one shows above FP4's rounding
WIDTHS = {"cpu": (256, 256), "cuda": (4096, 512)}  # hidden and intermediate


def run_check(
    options: dict[str, Any],
    formats: Sequence[str] | None,
    model: str | None,
    device: torch.device,
    printer: Printer,
    timed: bool,
) -> Report:
    """Collective. `options` are `MoeConfig` fields. Only rank 0's report has the model's logits."""
    # A capacity that the user set is the one that matters. The largest goes first, since MoRI's heap cannot grow.
    asked = MoeConfig.from_env(**options).max_tokens_per_rank
    own = [asked] if "max_tokens_per_rank" in options or asked != MoeConfig().max_tokens_per_rank else []
    prefill = [PREFILL_TOKENS[device.type]] if timed and device.type == "cuda" else []
    capacities = sorted({*CAPACITIES, *own, *prefill}, reverse=True)

    if model:
        from rtp_llm_mori.tools.check.logits import ShardedRun  # Transformers takes seconds to import

        sharded = ShardedRun.of(model, options, device)
        kinds = {(case.format, case.has_bias, case.activation): case for case, _ in sharded.layers}
        # No router or executor sees where the routing weight is applied.
        cases = [replace(case, config=case.config.replace(weight_on_input=False)) for case in kinds.values()]
    else:
        cases = _random_cases(options, formats, device, capacities[0])
    devices, verdicts = from_all_ranks(environment.Device.of(cases[0])), list(map(environment.Verdicts.of, cases))
    report = Report(devices, libraries(), environment.environment(), cases[0].config.to_dict(), verdicts)
    printer.environment(report)
    passed = [pair for case in cases for pair in _try_pairs(case, capacities, report, printer)]
    if not model:  # which has all the features that matter to it
        printer.say("The same with each feature that an executor does not decline")
        for case in cases:
            _try_features({name: it for name, it in features(case).items() if name != PLAIN}, report, printer)
        tried = _executors(cases)
        for other in () if formats else _other_cases(cases):
            is_brief = other.format.quantized and _executors([other]) <= tried
            _try_features({PLAIN: other} if is_brief else features(other), report, printer)
    if timed:
        printer.say("Microseconds for the layer (and for its experts alone) at each number of tokens a rank")
        for pair in passed:
            printer.say(f"  {pair.format.name} on {choose(pair)}", end="")
            report.timings += (timings := time_pair(_with_capacity(pair, capacities[0])))
            printer.timings(timings)
            printer.say()
    if model and cases[0].placement.rank == 0:
        printer.say(f"Mean relative error of {model}'s logits against one rank's")
        report.logits = sharded.against_one_rank()
        printer.say(f"  {report.logits.strategy} | {report.logits.capacity}: ", end="")
        printer.outcome(report.logits)
        printer.say()
    printer.summary(report)
    return report


def _formats(names: Sequence[str] | None) -> list[Format]:
    """By default bf16, and the first and the last of each family of quantised formats, which differ most."""
    if names:
        return [FORMATS_BY_NAME[name] for name in dict.fromkeys(names)]
    quantized = [format for format in FORMATS_BY_NAME.values() if format.quantized]
    families = [list(family) for _, family in groupby(quantized, type)]
    return list(dict.fromkeys([BF16, *(family[end] for family in families for end in (0, -1))]))


def _other_cases(cases: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Of the formats that `cases` lack, those that can hold their shape."""
    first, others = cases[0], []
    for format in FORMATS_BY_NAME.values():
        if all(format != case.format for case in cases) and _holds(format, first.config):
            others.append(replace(first, format=format, dtype=RandomLayer(first.config, format).dtype))
    return others


def _executors(cases: Sequence[LayerSpec]) -> set[type]:
    return {choose(pair).executor for case in cases for pair in _pairs(case)}


def _holds(format: Format, config: MoeConfig) -> bool:
    try:
        for shape in expert_shapes(config.hidden_size, config.intermediate_size).values():
            format.shapes(shape)
    except ValueError:
        return False
    return True


def _random_cases(
    options: dict[str, Any], names: Sequence[str] | None, device: torch.device, capacity: int
) -> list[LayerSpec]:
    hidden, inner = WIDTHS[device.type]
    experts = options.get("expert_num", EXPERTS_PER_RANK * dist.get_world_size())
    shape = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "expert_num": experts,
        "moe_k": min(MAX_SLOTS, experts),
    }
    config = MoeConfig.from_env(**shape | options)
    formats = [format for format in _formats(names) if names or _holds(format, config)]
    for format in formats:
        require_room(RandomLayer(config, format, device), dist.get_world_size(), capacity)
    with FusedMoeFactory(config) as factory:
        shapes_only = (RandomLayer(config, format, device).weights([]) for format in formats)
        return [factory.case(each.checked(0, config.hidden_size, config.intermediate_size)) for each in shapes_only]


def _try_pairs(case: LayerSpec, capacities: Sequence[int], report: Report, printer: Printer) -> list[LayerSpec]:
    """Returns those that passed at every capacity."""
    if not (pairs := _pairs(case)):
        return []
    trials, passed = Trials(case, capacities), []
    for pair in pairs:
        printer.say(f"  {case.format.name} on {choose(pair)}", end="")
        for capacity in capacities:
            printer.say(f" | {capacity}: ", end="")
            report.trials.append(trials.run(_with_capacity(pair, capacity)))
            printer.outcome(report.trials[-1])
        printer.say()
        if not any(trial.failure for trial in report.trials[-len(capacities) :]):
            passed.append(pair)
    return passed


def _try_features(cases: dict[str, LayerSpec], report: Report, printer: Printer) -> None:
    """Each executor runs behind the first router that can serve it."""
    by_executor: dict[str, dict[str, LayerSpec]] = {}
    for feature, case in cases.items():
        for pair in _pairs(_with_capacity(case, FEATURE_CAPACITY)):
            title = f"{case.format.name} on {choose(pair).executor.__name__}"
            by_executor.setdefault(title, {}).setdefault(feature, pair)
    for title, pairs in by_executor.items():
        printer.say(f"  {title}", end="")
        for feature, pair in pairs.items():
            printer.say(f" | {feature}: ", end="")
            report.features.append(replace(feature_trial(pair), feature=feature))
            printer.outcome(report.features[-1])
        printer.say()


def _pairs(case: LayerSpec) -> list[LayerSpec]:
    pairs = runnable_cases(case)
    # A pair that only some ranks can use would leave them waiting for the others.
    everyone = from_all_ranks([f"{pair.config.router} + {pair.config.executor}" for pair in pairs])
    if len(set(map(tuple, everyone))) > 1:
        usable = "; ".join(f"rank {rank} can use {theirs}" for rank, theirs in enumerate(everyone))
        raise ValueError(f"ranks differ in cards or libraries: for {case.format.name}, {usable}")
    return pairs


def _with_capacity(case: LayerSpec, capacity: int) -> LayerSpec:
    return replace(case, config=case.config.replace(max_tokens_per_rank=capacity))
