"""rejax, whose PPO and CartPole are one compiled JAX program. Prints the result as a line of JSON.

Where its work differs from ours: it clips each entry of the gradient instead of the norm, clips the
value loss, normalizes advantages in each minibatch, keeps its learning rate, does not bootstrap at
a time limit, and reports nothing. Start-up includes compiling, and the whole warm-up.
"""

import time

import jax
import measure
from rejax import PPO


def main() -> None:
    _, work, settings = measure.set_up(__doc__)
    algorithm = PPO.create(
        env=work.env,
        agent_kwargs={"activation": work.activation, "hidden_layer_sizes": work.hidden},
        num_envs=work.slots,
        num_steps=work.unroll,
        num_epochs=work.epochs,
        num_minibatches=work.updates // work.epochs,
        learning_rate=settings.lr,
        max_grad_norm=work.clip_gradients,
        gamma=settings.gamma,
        gae_lambda=settings.td_lambda,
        clip_eps=settings.ratio_clip,
        ent_coef=settings.entropy,
        normalize_rewards=work.normalize_rewards,
    )

    @jax.jit
    def train(state, iterations):
        return jax.lax.fori_loop(0, iterations, lambda _, x: algorithm.train_iteration(x), state)

    state = algorithm.init_state(jax.random.PRNGKey(0))
    # The first call changes the types of some counters, and so the second compiles again.
    for iterations in (1, work.warm_up - 1):
        state = jax.block_until_ready(train(state, iterations))
    first_update, start = time.time(), time.perf_counter()
    state = jax.block_until_ready(train(state, work.timed))
    seconds = time.perf_counter() - start
    weights = jax.tree.leaves([state.actor_ts.params, state.critic_ts.params])
    measure.check_work(
        work,
        updates=int(state.actor_ts.step) / (work.warm_up + work.timed),
        parameters=sum(each.size for each in weights),
    )
    measure.print_result(work, seconds, first_update)


if __name__ == "__main__":
    main()
