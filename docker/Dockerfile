# gpu-sampling on CUDA 13, which needs driver 580 or newer. From the repository's root:
#   docker build -f docker/Dockerfile -t gpu-sampling .
# The wheels bring NVRTC and the CUDA libraries, and `docker run --gpus` brings the driver.
FROM python:3.14-slim
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# With EXTRAS=cuda13 the image is much smaller, and scikit-learn fits the SVM.
ARG EXTRAS=cuml13,dask,embeddings,onnx,sql
WORKDIR /src
COPY pyproject.toml README.md ./
COPY gpu_sampling gpu_sampling
COPY kernels kernels
# PyTorch 2.16 pins a cuBLAS that CuPy's toolkit excludes. The constraint saves downloading it to find that out.
RUN echo "torch==2.15.*" > constraints.txt && pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

# Caches go where any user can write, since `docker run --user` gives one with no home.
# `-v gpu-sampling-cache:/cache` keeps the compiled kernels and embedding models from one run to the next.
ENV CUPY_CACHE_DIR=/cache HF_HOME=/cache/huggingface MPLCONFIGDIR=/tmp/matplotlib
RUN install -d -m 1777 /cache
VOLUME /cache
RUN useradd --uid 10001 --create-home sampler && install -d -o sampler /data
USER sampler
WORKDIR /data
ENTRYPOINT ["gpu-sampling"]
CMD ["--help"]
