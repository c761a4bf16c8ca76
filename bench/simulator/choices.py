"""The options and table cells that `baton bench simulate` and `baton bench sweep` share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from baton.errors import SetupError
from baton.specs import Targets
from bench.simulator.compare import BOUNDS, Report
from bench.simulator.family import RECIPES, named, steady_agents
from bench.simulator.jobs import Workload, from_trace, read_trace
from bench.simulator.policies import ABLATIONS, POLICIES, Policy
from bench.simulator.profiles import PROFILES, Profile

PEERS_NOTE = "Other routers are our implementations of their formulas."
Part = Literal["all", "first", "second"]
ProfileName = Annotated[str, Option(help=f"One of {', '.join(PROFILES)}.")]


def choose_profile(name: str, workers: int, prefill: int | None = None) -> Profile:
    if name not in PROFILES:
        raise SetupError(f"There is no profile {name!r}. There are {', '.join(PROFILES)}.")
    profile = PROFILES[name]
    if workers % profile.dp or (prefill or 0) % profile.dp:
        raise SetupError(f"{name} needs a multiple of {profile.dp} for --workers and --prefill.")
    return profile


def choose_policies(names: list[str]) -> dict[str, Policy]:
    known = POLICIES | ABLATIONS
    names = [own for name in names for own in (ABLATIONS if name == "ablations" else [name])]
    if unknown := [name for name in names if name not in known]:
        raise SetupError(f"There is no policy {unknown[0]!r}. There are {', '.join(known)}.")
    return {name: known[name] for name in names}


def check_workload(name: str, profile: Profile) -> None:
    if name not in RECIPES:
        raise SetupError(f"There is no workload {name!r}. There are {', '.join(RECIPES)}.")
    if (longest := RECIPES[name].longest) > profile.pool_tokens:
        raise SetupError(
            f"Generated workloads have prompts of up to {longest:,} tokens, "
            f"but this profile's pool holds {profile.pool_tokens:,}."
        )


def choose_workload(
    source: Path | str | None,
    profile: Profile,
    workers: int,
    part: Part = "all",
    requests: int | None = None,
) -> Workload:
    """`source` is a trace, a generated workload's name, or None for the profile's agents."""
    if source is None:
        longest = min(profile.pool_tokens * 3 // 4, 200_000)
        return steady_agents(profile.agents, longest, profile.grain, workers, seed=part)
    if isinstance(source, str):
        check_workload(source, profile)
        return named(source, profile.grain, workers)
    entries = read_trace(source)
    middle = len(entries) // 2
    entries = {"all": entries, "first": entries[:middle], "second": entries[middle:]}[part]
    return from_trace(entries[:requests], profile.grain)


def scaled_targets(profile: Profile, scale: float) -> Targets:
    own = profile.targets
    ttft, multiple, itl = own.ttft, own.ttft_multiple, own.inter_token or 0
    return Targets(ttft=ttft * scale, ttft_multiple=multiple * scale, inter_token=itl * scale)


def rate_of(report: Report, rate: float) -> str:
    """A search that found no rate too high gives only a lower limit."""
    return f"{'>' if report['is_search_capped'] else ''}{rate:.3g}"


def shares_of_bounds(report: Report) -> str:
    shares = (report[f"share_of_{name}"] for name in BOUNDS)
    return " ".join("-" if share is None else f"{share:.0%}" for share in shares)
