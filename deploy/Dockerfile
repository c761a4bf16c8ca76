# From the root of the checkout:
#   docker build -f deploy/Dockerfile -t baton .                        # for GPUs
#   docker build -f deploy/Dockerfile -t baton --build-arg DEVICE=cpu .
#   docker build -f deploy/Dockerfile -t baton --build-arg NETWORK=efa .  # for GPUs on AWS
# On one machine, create a key first, since the server will not listen on 0.0.0.0 without one:
#   docker run -v baton:/data baton baton keys create --admin
#   docker run -v baton:/data --gpus all --shm-size 2g -p 8000:8000 baton
# torch's own wheels bring CUDA, so the image needs only the node's driver.
FROM python:3.12-slim-trixie

ARG DEVICE=cuda
# Triton compiles its launchers with gcc, UCX reaches RDMA through the verbs providers,
# KubeRay's probes use wget, and rayservice.yaml keeps Ray's control store in Redis.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      gcc libc6-dev ibverbs-providers librdmacm1 redis-server wget \
 && rm -rf /var/lib/apt/lists/*

ARG NETWORK=verbs
RUN --mount=source=deploy/efa.sh,target=/efa.sh \
    if [ "$NETWORK" = efa ]; then bash /efa.sh && rm -rf /var/lib/apt/lists/*; fi

RUN --mount=target=/source,rw cd /source \
 && install="pip install --no-cache-dir --constraint constraints.txt" \
 && if [ "$DEVICE" = cpu ]; then \
      $install --no-deps --index-url https://download.pytorch.org/whl/cpu torch && $install .; \
    else \
      $install '.[cuda]'; \
    fi

RUN useradd --create-home --uid 1000 baton && install -d -o baton /data
USER 1000
WORKDIR /home/baton
ENV HF_HOME=/data/huggingface XDG_STATE_HOME=/data/state
# GKE mounts the NVIDIA driver here, and leaves it to the image to tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
VOLUME /data
EXPOSE 8000 9000
CMD ["baton", "serve", "--host", "0.0.0.0"]
