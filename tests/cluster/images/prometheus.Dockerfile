ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
FROM ${BASE_IMAGE}
COPY prometheus /usr/local/bin/
USER 1000:1000
ENTRYPOINT ["prometheus"]
