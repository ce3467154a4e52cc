"""`fit` and `solve` beside curvlinops, on the resnet workload's empirical Fisher.

Both libraries cover the weights of the convolutions and of the linear layer, with its bias in
one block. Agreement is the relative difference between their results on a random vector.
"""

import statistics
from functools import partial

import torch

import ekfac
from benchmarks.tools import peers, timing
from benchmarks.tools.memory import peak_megabytes
from benchmarks.workloads.catalog import MAIN

EPS = 1e-3


def ours(net, loader, method, vector):
    curvature = ekfac.fit(net, loader, torch.nn.CrossEntropyLoss(), method=method, progress=False)
    return lambda: list(curvature.solve(vector, EPS).values())


def theirs(net, loader, method, vector):
    peers.require("curvlinops")
    import curvlinops

    kind = curvlinops.EKFACLinearOperator if method == "ekfac" else curvlinops.KFACLinearOperator
    operator = kind(
        net,
        torch.nn.CrossEntropyLoss(),
        [net.get_parameter(name) for name in vector],
        loader,
        fisher_type="empirical",
        separate_weight_and_bias=False,
        check_deterministic=False,
        num_data=sum(len(x) for x, _ in loader),
        num_per_example_loss_terms=1,
    )
    inverse = curvlinops.KFACInverseLinearOperator(operator, damping=EPS, use_exact_damping=True)
    return lambda: inverse @ list(vector.values())


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    torch.manual_seed(0)
    workload, device = MAIN["resnet"], arguments.device
    net = workload.model().to(device).eval()
    loader = [workload.random_batch(device) for _ in range(arguments.batches)]
    shapes = ekfac.fit(net, loader[:1], workload.loss, method="kfac", progress=False).shapes
    vector = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    rows = []
    for method in ("kfac", "ekfac"):
        makers = {
            name: partial(library, net, loader, method, vector)
            for name, library in (("ekfac", ours), ("curvlinops", theirs))
        }
        fits, solves, results = {name: [] for name in makers}, {name: [] for name in makers}, {}
        for _ in range(arguments.rounds):
            for name, make in makers.items():
                solve, fitting = timing.timed(make, device)
                # curvlinops leaves work to its first solve, so that counts as fitting for both.
                fits[name].append(fitting + timing.timed(solve, device)[1])
                result, seconds = timing.timed(solve, device)
                solves[name].append(seconds)
                results[name] = torch.cat([part.flatten() for part in result])
        for name, make in makers.items():
            difference = (results[name] - results["ekfac"]).norm() / results[name].norm()
            rows.append(
                [
                    method.upper(),
                    name,
                    f"{statistics.median(fits[name]):.2f}",
                    f"{1000 * statistics.median(solves[name]):.1f}",
                    f"{peak_megabytes(lambda make=make: make()(), device):.0f}",
                    f"{difference:.0e}" if difference else "",
                ]
            )
    print(timing.table(["Method", "Library", "Fit, s", "Solve, ms", "Peak MB", "Difference"], rows))


if __name__ == "__main__":
    main()
