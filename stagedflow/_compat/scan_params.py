"""How `scan_p` partitions its operands: by counts on JAX 0.10, by trees later."""

from jax.core import ParamDict

from stagedflow._compat.version import JAX

if JAX >= (0, 11):
    from jax._src.flattree import nones, pack


def read_counts(params: ParamDict) -> tuple[int, int]:
    """Return the numbers of constants and carries."""
    if JAX < (0, 11):
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def write_counts(consts: int, carry: int, xs: int, ys: int) -> ParamDict:
    if JAX < (0, 11):
        return {"num_consts": consts, "num_carry": carry}
    pack_groups = lambda *sizes: pack(tuple(map(nones, sizes)))
    return {"ft_in": pack_groups(consts, carry, xs), "ft_out": pack_groups(carry, ys)}
