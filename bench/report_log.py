"""Writes a log for measuring `poolshim report`. Usage: report_log.py EVENTS LIVE_BLOCKS"""

import sys


def call_line(number: int, name: str, block: int) -> str:
    size = f'"bytes":{256 << block % 12},' if name == "cuMemAllocAsync" else ""
    return (
        f'{{"schema":1,"time":{1767225600 + number / 1e5:.6f},"pid":812,"event":"call",'
        f'"call":"{name}","result":0,{size}"pointer":"{0x302000000 + (block << 19):#x}",'
        f'"stream":"0x55d0c0a1b2c0","device":0,"thread":812}}\n'
    )


def main(events: int, live_blocks: int) -> None:
    allocated = freed = 0
    for number in range(events):
        if allocated - freed < live_blocks:
            sys.stdout.write(call_line(number, "cuMemAllocAsync", allocated))
            allocated += 1
        else:
            sys.stdout.write(call_line(number, "cuMemFreeAsync", freed))
            freed += 1


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(int(sys.argv[1]), int(sys.argv[2]))
