"""Copies standard input to standard error, less TensorFlow's chatter. It runs as a script, on the bare interpreter.

TF_CPP_MIN_LOG_LEVEL cannot do this job. It is read once, as TensorFlow loads, which a notebook may have done already;
it hides real errors with the harmless ones; and TFLite's converter and interpreter ignore it.
"""

import os
import re

_STAMP = rb"(?:\d{4}-\d\d-\d\d [\d:.]+: %b |%b\d{4} [\d:.]+ +\d+ )"
# Logged as errors on sound machines: with no GPU, with a second library that uses CUDA, or with no AVX-512.
_HARMLESS = rb"failed call to cuInit|Unable to register cu|use_unbounded_threadpool|oneDNN supports DT_\w+ only"
_CHATTER = (
    _STAMP % (b"[IW]", b"[IW]") + rb"\S+\.(?:cc|h):\d+\]",
    _STAMP % (b"E", b"E") + rb".*(?:%b)" % _HARMLESS,
    rb"WARNING: All log messages before absl::InitializeLog",
    rb"To enable the following instructions: ",
    rb"INFO: Created TensorFlow Lite ",
    rb"fully_quantize: \d",
)
# A status goes on over further lines: any more of its message, then the ops that it came from, as "\t [[{{node A}}]]".
_REST = rb"(?:(?:(?!%b).*\n){0,20}?\t ?\[\[.*\n)*(?:\t.*\n|\d+ (?:successful operations|derived errors).*\n)*" % (
    _STAMP % (b"[IWEF]", b"[IWEF]")
)
_LINE = re.compile(rb"^(?:%b).*\n%b" % (b"|".join(_CHATTER), _REST), re.MULTILINE)


def main() -> None:
    # Each of those messages is one write, so a read gets it whole. Other text is not held back until its line ends.
    with open(2, "wb") as output:
        while text := os.read(0, 1 << 20):
            output.write(_LINE.sub(b"", text))
            output.flush()


if __name__ == "__main__":
    main()
