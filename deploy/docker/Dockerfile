# From the repository's root:
#   docker build -f deploy/docker/Dockerfile -t tokenmill .
#   docker build -f deploy/docker/Dockerfile -t tokenmill:cluster --build-arg EXTRAS=cluster .
FROM python:3.11-bookworm AS build
ARG EXTRAS=""
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY csrc /source/csrc
COPY src /source/src
RUN python -m venv /opt/tokenmill \
    && /opt/tokenmill/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim-bookworm
ARG EXTRAS=""
# KubeRay's probes run wget, and Triton compiles its launchers with gcc.
RUN if [ -n "$EXTRAS" ]; then \
        apt-get update && apt-get install -y --no-install-recommends wget gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 1000 --create-home tokenmill \
    && install -d -o tokenmill /data \
    && echo 'PATH=/opt/tokenmill/bin:$PATH' > /etc/profile.d/tokenmill.sh
COPY --from=build /opt/tokenmill /opt/tokenmill
USER 1000
ENV PATH=/opt/tokenmill/bin:$PATH HF_HOME=/data/models TOKENMILL_DATA_DIR=/data/server TOKENMILL_HOST=0.0.0.0
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["tokenmill"]
CMD ["--help"]
