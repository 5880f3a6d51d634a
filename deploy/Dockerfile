# From the repository's root:  docker build -f deploy/Dockerfile -t alf-ddp .
FROM python:3.11-slim-bookworm

# For TrainerConfig.compile: Triton needs a C compiler, and the CPU's kernels one for C++.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# All hosts need the same versions, so these are the pinned ones. torch has a layer of its own,
# which changes to the code leave alone.
WORKDIR /src
COPY requirements-dev.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint requirements-dev.txt torch

# With extras: --build-arg PACKAGE='.[mujoco]'
# For examples/bert_classifier.py: --build-arg PACKAGE='.[transformers]'
ARG PACKAGE=.
COPY pyproject.toml setup.py README.md ./
COPY alf_ddp alf_ddp
RUN pip install --no-cache-dir --constraint requirements-dev.txt "$PACKAGE" \
    && useradd --create-home --uid 1000 alf

WORKDIR /home/alf
COPY examples examples
USER 1000:1000

# The arguments are torchrun's, so any script will do: --standalone examples/plain_module.py
ENTRYPOINT ["torchrun"]
CMD ["--standalone", "-m", "alf_ddp.train", "--help"]
