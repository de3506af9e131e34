"""Find the tactic that breaks a program's numbers on real data, and ban it."""

import numpy as np
from tvm import te, topi

import searchpolicy as sp

program = sp.Program()
value, weights = program.input("x", (16, 32)), program.input("w", (32, 32))
for n in range(3):
    value = program.layer(f"dense{n}", topi.nn.matmul, value, weights)
    value = program.layer(f"softmax{n}", topi.nn.softmax, value)


class Hasty(sp.Backend):
    """A softmax that does not subtract the maximum. It passes every check on small test data."""

    name = "hasty"

    def supports(self, layer):
        return layer.name.startswith("softmax")

    def apply(self, layer, config):
        x, k = te.placeholder((16, 32)), te.reduce_axis((0, 32))
        total = te.compute((16,), lambda i: te.sum(te.exp(x[i, k]), k))
        return te.create_prim_func(
            [x, te.compute(x.shape, lambda i, j: te.exp(x[i, j]) / total[i])]
        )


# The real data is larger. Each build is compared with the naive build on it. For a test of your
# own, give check=["python", "my_test.py"], which finds the build in $SEARCHPOLICY_LIBRARY.
rng = np.random.default_rng(0)
inputs = {"x": rng.uniform(-40, 40, (16, 32)), "w": rng.uniform(-1, 1, (32, 32))}
hunter = sp.Hunter(program, inputs=inputs, backends=[Hasty], cache="timing.jsonl", seed=0)

# `searchpolicy debug build`: each build has other tactics, and goes into good/ or bad/.
attempts = hunter.build(until="bad")

# `searchpolicy debug diff-tactics`: after so few builds, several tactics look alike.
for suspect in hunter.diff_tactics()[:4]:
    print(suspect["score"], suspect["layer"], suspect["kernel"])

# `searchpolicy debug reduce --ban`: bisecting between a good and a bad replay leaves one.
found = hunter.reduce(attempts[0].replay, attempts[-1].replay, ban=True)
(culprit,) = found.culprits
print(f"{culprit['kernel']} breaks {culprit['layer']}. That took {len(found.attempts)} builds.")
assert (culprit["layer"], culprit["backend"]) == ("softmax0", "hasty")

# No build with this cache uses it again.
built = program.build(cache="timing.jsonl", backends=[Hasty], on_miss="default", verbose=0)
assert all(layer["backend"] != "hasty" for layer in built.layers)
