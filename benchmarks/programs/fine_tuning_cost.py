"""The seconds and the peak memory of a short fine-tune of distilgpt2, over fused AdamW's.

Twelve steps of 256 tokens are the worst case for AutoKFAC: five of them are refreshes, and so small
a batch makes the passes cheap. Each run is in a process of its own, and counts the optimiser's
construction. Peak memory is that of all tensors, the model's included.
"""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.tools import timing
from benchmarks.tools.memory import peak_megabytes
from benchmarks.tools.optimizers import trained
from ekfac.optim import AutoKFAC

STEPS, EXAMPLES, POSITIONS = 12, 4, 64
CONTESTANTS = {
    "AdamW": lambda net: torch.optim.AdamW(trained(net), 1e-4, fused=True),
    "AutoKFAC(params)": lambda net: AutoKFAC(trained(net), 1e-4),
    "AutoKFAC(net)": lambda net: AutoKFAC(net, 1e-4),
}


def model(job):
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for parameter in net.parameters():  # They are mapped from the file until they are written to.
        parameter.data = parameter.data.clone()
    lora = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True)
    return (peft.get_peft_model(net, lora) if job == "lora" else net).train()


def measure(job, contestant, figure, threads, device):
    """Returns the "seconds" or the "memory" of one run."""
    timing.prepare(threads)
    torch.manual_seed(0)
    net = model(job).to(device)
    batches = torch.randint(50_000, (STEPS, EXAMPLES, POSITIONS), device=device)

    def train(steps):
        optimizer = CONTESTANTS[contestant](net)
        for tokens in batches[:steps]:
            optimizer.zero_grad()
            net(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()

    if figure == "seconds":
        return timing.timed(lambda: train(STEPS), device)[1]
    # The first four steps are of every kind that there is.
    return peak_megabytes(lambda: train(4), device) + sum(p.nbytes for p in net.parameters()) / 1e6


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--job", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names, rows = list(dict.fromkeys(["AdamW", *arguments.only])), []
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peft", "torch._dynamo"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:

        def each(job, figure):
            where = arguments.threads, arguments.device
            return [pool.submit(measure, job, name, figure, *where).result() for name in names]

        for job in arguments.job:
            rounds = [each(job, "seconds") for _ in range(arguments.rounds)]
            seconds, memory = (
                list(map(statistics.median, zip(*rounds, strict=True))),
                each(job, "memory"),
            )
            for name, time, peak in zip(names, seconds, memory, strict=True):
                ratios = f"{time / seconds[0]:.2f}", f"{peak / memory[0]:.2f}"
                rows.append([job, name, f"{time:.1f}", ratios[0], f"{peak:,.0f}", ratios[1]])
    print(timing.table(["Job", "", "Seconds", "÷ AdamW's", "Peak MB", "÷ AdamW's"], rows))


if __name__ == "__main__":
    main()
