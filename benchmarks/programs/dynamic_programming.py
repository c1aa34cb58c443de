"""Loops that fill a table."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_integers, draw_normal, draw_uniform, index_by_name, make_sized_programs


def edit_distance(flow):
    """Levenshtein's distance, a cell at a time."""

    def compute_distance(a, b):
        def compute_row(row, letter):
            def compute_cell(left, x):
                cost = jnp.minimum(jnp.minimum(left, x["up"]) + 1, x["diagonal"] + (letter != x["letter"]))
                return cost, cost

            cells = flow.scan(compute_cell, row[0] + 1, {"diagonal": row[:-1], "up": row[1:], "letter": b})[1]
            return jnp.concatenate([row[:1] + 1, cells]), None

        return flow.scan(compute_row, jnp.arange(len(b) + 1), a)[0][-1]

    return compute_distance, (draw_integers(0, 4, 500), draw_integers(1, 4, 500))


def viterbi(state_count, flow):
    """The most likely path through a hidden Markov model."""

    def decode(transition_logits, emission_logits, symbols):
        def run_forward(best, symbol):
            scores = best[:, None] + jax.nn.log_softmax(transition_logits)
            return scores.max(0) + jax.nn.log_softmax(emission_logits)[:, symbol], scores.argmax(0)

        best, backpointers = flow.scan(run_forward, jnp.zeros(state_count), symbols)
        return best.max(), flow.scan(lambda s, row: (row[s], s), best.argmax(), backpointers, reverse=True)[1][-10:]

    return decode, (draw_normal(0, state_count, state_count), draw_normal(1, state_count, 4), draw_integers(2, 4, 2000))


def knapsack(capacity, flow):
    """Which of 200 items to take, by dynamic programming."""

    def solve(weights, values):
        def add_item(best, item):
            weight, value = item
            remaining_capacity = jnp.arange(capacity + 1) - weight
            with_item = jnp.where(remaining_capacity >= 0, best[jnp.maximum(remaining_capacity, 0)] + value, 0)
            return jnp.maximum(best, with_item), with_item > best

        def backtrack(remaining_capacity, item):
            weight, taken = item
            return remaining_capacity - weight * taken[remaining_capacity], taken[remaining_capacity]

        best, choices = flow.scan(add_item, jnp.zeros(capacity + 1, int), (weights, values))
        return best[-1], flow.scan(backtrack, capacity, (weights, choices), reverse=True)[1]

    return solve, (1 + draw_integers(0, capacity // 10, 200), draw_integers(1, 100, 200))


def dijkstra(node_count, flow):
    """The shortest paths from one node of a dense graph."""

    def compute_distances(lengths):
        def visit_node(_, state):
            distance, visited = state
            node = jnp.argmin(jnp.where(visited, jnp.inf, distance))
            return jnp.minimum(distance, distance[node] + lengths[node]), visited.at[node].set(True)

        return flow.fori_loop(
            0, node_count, visit_node, (jnp.full(node_count, jnp.inf).at[0].set(0), jnp.zeros(node_count, bool))
        )[0]

    return compute_distances, (draw_uniform(0, node_count, node_count),)


def value_iteration(asset_count, flow):
    """A household's savings problem, with two levels of income."""

    def solve(grid, incomes, transitions):
        consumption = 1.02 * grid[:, None, None] + incomes[:, None] - grid
        utility = jnp.where(consumption > 0, jnp.log(consumption), -jnp.inf)

        def apply_bellman_operator(state):
            value = jnp.max(utility + 0.95 * transitions @ state[0].T, -1)
            return value, abs(value - state[0]).max()

        return flow.while_loop(
            lambda state: state[1] > 1e-4, apply_bellman_operator, (jnp.zeros((asset_count, 2)), jnp.inf)
        )[0]

    return solve, (jnp.linspace(0, 10, asset_count), jnp.array([0.5, 1.5]), jnp.array([[0.8, 0.2], [0.1, 0.9]]))


def warping(length, flow):
    """The gradient of a soft time-warping distance."""

    def compute_distance(a, b):
        def compute_row(above, x):
            def compute_cell(left, inputs):
                y, up, diagonal = inputs
                cost = (x - y) ** 2 - jax.nn.logsumexp(-jnp.stack([left, up, diagonal]))
                return cost, cost

            return jnp.append(1e3, flow.scan(compute_cell, 1e3, (b, above[1:], above[:-1]))[1]), None

        return flow.scan(compute_row, jnp.full(length + 1, 1e3).at[0].set(0), a)[0][-1]

    return jax.grad(compute_distance), (draw_normal(0, length), draw_normal(1, length))


def ctc_gradient(label_count, flow):
    """The gradient of the connectionist temporal classification loss of one utterance."""

    def compute_loss(logits, text):
        padded = jnp.zeros(2 * label_count + 1, int).at[1::2].set(text)
        may_skip = padded != jnp.roll(padded, 2)
        shift = lambda alpha, offset: jnp.pad(alpha, (offset, 0), constant_values=-1e9)[:-offset]

        def process_frame(alpha, scores):
            paths = jnp.stack([alpha, shift(alpha, 1), jnp.where(may_skip, shift(alpha, 2), -1e9)])
            return jax.nn.logsumexp(paths, 0) + scores[padded], None

        alpha = flow.scan(process_frame, jnp.full(len(padded), -1e9).at[0].set(0), jax.nn.log_softmax(logits))[0]
        return -jnp.logaddexp(alpha[-1], alpha[-2])

    return jax.grad(compute_loss), (draw_normal(0, 5 * label_count, 30), 1 + draw_integers(1, 29, label_count))


SIZES = {
    viterbi: (8, 96),
    knapsack: (50, 5000),
    dijkstra: (32, 1000),
    value_iteration: (16, 300),
    warping: (30, 400),
    ctc_gradient: (10, 200),
}
PROGRAMS = index_by_name(edit_distance) | make_sized_programs(SIZES)
