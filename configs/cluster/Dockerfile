# From the checkout's root: docker build -f configs/cluster/Dockerfile --build-arg CANN_IMAGE=IMAGE -t raynpu:0.1.0 .
# IMAGE is a quay.io/ascend/cann image with Python 3.11, for your chip, and with the CANN release that Huawei's table
# gives for the torch_npu of constraints-npu.txt.
ARG CANN_IMAGE
FROM ${CANN_IMAGE}
WORKDIR /opt/raynpu
COPY pyproject.toml README.md constraints.txt constraints-npu.txt ./
COPY configs configs
COPY jobs jobs
COPY raynpu raynpu
# PyPI's x86 torch is a CUDA build, beside which torch_npu aborts.
RUN grep -v '^torch' constraints.txt | cat - constraints-npu.txt > /tmp/constraints.txt \
    && pip install --no-cache-dir --extra-index-url https://download.pytorch.org/whl/cpu -c /tmp/constraints.txt '.[npu]'
# KubeRay starts Ray through a login shell.
RUN echo '. /usr/local/Ascend/cann/set_env.sh' > /etc/profile.d/cann.sh
