"""`python -m langevin_jax`: sample the eight-schools posterior (Rubin 1981)."""

import time

import jax

import langevin_jax as lj


def main() -> None:
    example = lj.examples.eight_schools()
    seconds = []
    for seed in range(2):
        start = time.perf_counter()
        posterior = lj.sample(jax.random.key(seed), example.target, example.position)
        seconds.append(time.perf_counter() - start)
    print("Eight schools: the effect in school j is mu + tau * z[j].\n")
    print(posterior)
    print(f"Device: {jax.devices()[0].device_kind}.")
    print(f"Time: {seconds[0]:.1f} s with compilation, then {seconds[1]:.3f} s for a second run.")


if __name__ == "__main__":
    main()
