# UNTRIED: this image has never been built or run. docs/rocm.md gives the reason for each version.
FROM rocm/pytorch:rocm7.2.4_ubuntu22.04_py3.10_pytorch_release_2.10.0

# MoRI's wheel links these and bundles none. The two for verbs serve several nodes.
RUN apt-get update \
    && apt-get install -y --no-install-recommends git libgrpc++1 libprotobuf23 libpci3 libdrm-amdgpu1 libnuma1 \
        libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# Before AITER, or pip would put back the Triton that torch asks for.
COPY . /src
RUN pip install --no-cache-dir /src amd-mori==1.2.4

# This also installs FlyDSL and AMD's Triton 3.7. It only warns if the latter fails, hence the import.
RUN git clone --recursive --branch v0.1.20.post1 https://github.com/ROCm/aiter.git /opt/aiter \
    && cd /opt/aiter \
    && pip install --no-cache-dir -r requirements.txt \
    && python3 setup.py develop \
    && python3 -c "import triton"

# All of them compile on first use, so mount a volume here.
ENV AITER_JIT_DIR=/cache/aiter MORI_JIT_CACHE_DIR=/cache/mori TRITON_CACHE_DIR=/cache/triton
# As in MoRI's own image: without it, older amdgpu drivers can refuse MoRI's heap while memory is free.
ENV MALLOC_MMAP_THRESHOLD_=131072
