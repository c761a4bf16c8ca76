"""Worker pools. An account's pool is the set of a model's groups that serve the account."""

from baton.specs import GroupSpec, Role
from router.errors import Problem, RequestError
from router.placement.view import in_role


class Pools:
    """For each role, an account uses the groups dedicated to it, or else the shared groups.

    An auto group has both roles, but may serve an account in only one of them.
    """

    def __init__(self, groups: list[GroupSpec]) -> None:
        self._model = groups[0].model.name
        accounts = None, *(name for group in groups for name in group.accounts)
        self._pools = {name: _pool(groups, name) for name in accounts}
        self._decoders = {name: _serving(groups, name, "decode") for name in accounts}

    def groups(self, account: str) -> frozenset[str]:
        return self._pools.get(account, self._pools[None])

    def decoders(self, account: str) -> frozenset[str]:
        return self._decoders.get(account, self._decoders[None])

    def are_alike(self, account: str, other: str) -> bool:
        return self.decoders(account) == self.decoders(other)

    def check(self, account: str) -> None:
        if not self.decoders(account):
            message = f"All of {self._model}'s decode workers are dedicated to other accounts."
            raise RequestError(Problem.PRIVATE_MODEL, message, "model")


def _pool(groups: list[GroupSpec], account: str | None) -> frozenset[str]:
    prefills, decodes = _serving(groups, account, "prefill"), _serving(groups, account, "decode")
    partly = {group.name for group in groups if group.role == "auto"} & (prefills ^ decodes)
    parts = {in_role(name, "prefill" if name in prefills else "decode") for name in partly}
    return (prefills | decodes) - partly | parts


def _serving(groups: list[GroupSpec], account: str | None, role: Role) -> frozenset[str]:
    able = [group for group in groups if group.role in (role, "auto")]
    own = frozenset(group.name for group in able if account in group.accounts)
    return own or frozenset(group.name for group in able if not group.accounts)
