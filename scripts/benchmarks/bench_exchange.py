"""Times the exchange of tokens between experts in place, beside the all-gather of the experts that it replaces.

Start a rank for each GPU: torchrun --standalone --nproc_per_node gpu -m scripts.benchmarks.bench_exchange
"""

import argparse
from functools import partial

import torch

from fsdpqlora.config.flags import Config
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.kernels.autotune import time_call
from fsdpqlora.model.experts.exchange import TokenExchange


def there_and_back(exchange: TokenExchange, x: torch.Tensor) -> torch.Tensor:
    return exchange.reduce_scatter(exchange.all_gather(x, len(x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden_size", type=int, default=2880, help="Default: gpt-oss-120b's")
    parser.add_argument("--expert_bytes", type=int, default=1_700_000_000, help="of one layer. Default: gpt-oss-120b's")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1600, 16384], help="of each rank")
    arguments = parser.parse_args()
    with join_world(Config()) as world:
        device = world.device
        exchange = TokenExchange(world.mesh.get_group(0), world.rank, world.size)
        lines = []
        for tokens in arguments.tokens:
            x = torch.zeros(tokens, arguments.hidden_size, dtype=torch.bfloat16, device=device)
            seconds = time_call(partial(there_and_back, exchange, x), device, calls=5)
            rate = 2 * x.nbytes * (world.size - 1) / seconds / 1e9
            lines.append(f"exchanging {tokens:,} tokens there and back: {1e3 * seconds:.2f} ms, {rate:.1f} GB/s")
        shard = torch.zeros(arguments.expert_bytes // 4 // world.size, 1, device=device)
        seconds = time_call(lambda: exchange.all_gather(shard, len(shard)), device, calls=3)
        lines.append(f"gathering a layer's experts instead: {1e3 * seconds:.2f} ms")
        for line in lines if world.is_main else ():
            print(f"RESULT on {world.size} x {world.device_name()}, {line}", flush=True)


if __name__ == "__main__":
    main()
