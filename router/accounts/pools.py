"""Worker pools. An account's pool is the set of a model's groups that serve the account."""

from baton.specs import GroupSpec
from router.errors import Problem, RequestError


class Pools:
    """For each role, an account uses the groups dedicated to it, or else the shared groups."""

    def __init__(self, groups: list[GroupSpec]) -> None:
        self._model = groups[0].model.name
        self._decoders = {group.name for group in groups if group.can_decode}
        self._shared = _pool(groups, None)
        self._own = {name: _pool(groups, name) for group in groups for name in group.accounts}

    def groups(self, account: str) -> frozenset[str]:
        return self._own.get(account, self._shared)

    def decoders(self, account: str) -> frozenset[str]:
        return self.groups(account) & self._decoders

    def are_alike(self, account: str, other: str) -> bool:
        return self.decoders(account) == self.decoders(other)

    def check(self, account: str) -> None:
        if not self.decoders(account):
            message = f"All of {self._model}'s decode workers are dedicated to other accounts."
            raise RequestError(Problem.PRIVATE_MODEL, message, "model")


def _pool(groups: list[GroupSpec], account: str | None) -> frozenset[str]:
    own = [group for group in groups if account in group.accounts]
    roles = {group.role for group in own}
    shared = [group for group in groups if not group.accounts and group.role not in roles]
    return frozenset(group.name for group in (*own, *shared))
