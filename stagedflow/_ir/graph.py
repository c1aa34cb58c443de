"""The def-use graph of a jaxpr. Equations are hashed by identity."""

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Atom, Eqn, Jaxpr, Var
from stagedflow._compat.runtime import context_free_weak_cache
from stagedflow._ir import traits


class DefUseGraph:
    """The definitions and uses at the top level of one jaxpr. `get_def_use_graph` caches it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._outputs = jaxpr.outvars
        self._definitions = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._users: dict[Var, list[Eqn | None]] = {}
        for user, atoms in (*((eqn, eqn.invars) for eqn in jaxpr.eqns), (None, jaxpr.outvars)):
            for atom in atoms:
                if type(atom) is Var:
                    self._users.setdefault(atom, []).append(user)

    def get_defining_eqn(self, atom: Atom) -> Eqn | None:
        """Return the equation that defines `atom`, or None for an input or a literal."""
        return self._definitions.get(atom) if type(atom) is Var else None

    def get_users(self, atom: Atom) -> list[Eqn | None]:
        """Return the user for each use of `atom`, with None for each use as an output of the jaxpr."""
        return self._users.get(atom, []) if type(atom) is Var else []

    def is_used_once(self, atom: Atom) -> bool:
        return len(self.get_users(atom)) == 1

    def get_sole_user(self, atom: Atom) -> Eqn | None:
        """Return the equation that has the only use of `atom`, or None."""
        return self.get_users(atom)[0] if self.is_used_once(atom) else None

    def find_additions(self, accumulator: Var, output_index: int) -> list[Eqn]:
        """Return the chain of additions from the input `accumulator` to an output, if it may be reassociated."""
        chain = []
        while (eqn := self.get_sole_user(accumulator)) is not None:
            is_addition = traits.get_name(eqn) in ("add", "add_any") and traits.is_rewritable(eqn)
            if not is_addition or any(get_array_type(x).shape != get_array_type(accumulator).shape for x in eqn.invars):
                return []
            chain.append(eqn)
            accumulator = eqn.outvars[0]
        return chain if self.is_used_once(accumulator) and self._outputs[output_index] is accumulator else []

    def find_addends(self, accumulator: Var, output_index: int) -> list[Atom]:
        """Return the terms that `find_additions` adds to `accumulator`."""
        chain = self.find_additions(accumulator, output_index)
        partial_sums = {id(accumulator), *(id(eqn.outvars[0]) for eqn in chain)}
        return [atom for eqn in chain for atom in eqn.invars if id(atom) not in partial_sums]


@context_free_weak_cache
def get_def_use_graph(jaxpr: Jaxpr) -> DefUseGraph:
    return DefUseGraph(jaxpr)
