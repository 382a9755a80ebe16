# The build context is the folder that holds the bundle and its .sha256 file:
#   docker build -f deploy/kubernetes/Dockerfile -t driftgate:0.2.0 \
#     --build-arg BUNDLE=driftgate-0.2.0-linux-x86_64.tar.gz dist
# A CUDA bundle needs a runtime image of the same major version, with cuDNN for ONNX Runtime:
#     --build-arg BASE=nvidia/cuda:12.8.1-cudnn-runtime-ubuntu24.04
ARG BASE=debian:13-slim

FROM ${BASE} AS unpacked
ARG BUNDLE
WORKDIR /bundle
COPY ${BUNDLE} ${BUNDLE}.sha256 ./
RUN sha256sum --check "${BUNDLE}.sha256" \
    && mkdir /opt/driftgate \
    && tar -xzf "${BUNDLE}" -C /opt/driftgate --strip-components=1 --no-same-owner

# Needed for an https --url. Slim images have no CA certificates.
FROM debian:13-slim AS certificates
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates

FROM ${BASE}
COPY --from=certificates /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=unpacked /opt/driftgate /opt/driftgate
ENV PATH=/opt/driftgate:${PATH}
# The user is numeric so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
# Fails the build if the base's C library is older than the bundle needs.
RUN ["driftgate", "--version"]
ENTRYPOINT ["driftgate"]
CMD ["--help"]
