"""Times the links as `train` does at start-up, and prints them beside what `plan --gpu` assumes.

Start a rank for each GPU: torchrun --standalone --nproc_per_node gpu -m scripts.benchmarks.bench_links
"""

from fsdpqlora.config.flags import Config
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.planning.hardware.links import describe_links, time_links
from fsdpqlora.planning.hardware.machine import agree_on_machine


def main() -> None:
    config = Config()
    with join_world(config) as world:
        assumed = agree_on_machine(config, world).links
        measured = time_links(world, assumed)
        if not world.is_main:
            return
        for title, links in (("measured", measured), ("assumed", assumed)):
            print(f"RESULT links, {title}: {describe_links(links, world.size, world.local_size)}", flush=True)


if __name__ == "__main__":
    main()
