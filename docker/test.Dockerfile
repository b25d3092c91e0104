# The test suite, with the kernels under the CPU emulation. It needs no GPU. From the repository's root:
#   docker build -f docker/test.Dockerfile -t gpu-sampling-test . && docker run --rm gpu-sampling-test
# Append `-m embeddings` for the tests that download real embedding models.
FROM python:3.14-slim

# The tests start their own PostgreSQL server, and an S3 server from the test extra.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ chromium postgresql \
    && rm -rf /var/lib/apt/lists/*

RUN useradd --uid 10001 --create-home tester && install -d -o tester /src
WORKDIR /src
COPY --chown=tester . .
RUN pip install --no-cache-dir -e ".[test,embeddings]"

USER tester
# Makes a skipped kernel, browser, database or ONNX test a failure.
ENV CI=true
ENTRYPOINT ["python", "-m", "pytest", "-n", "auto"]
