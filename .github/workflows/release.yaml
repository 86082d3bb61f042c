# From a tag such as v0.1.0: the wheel, the images for amd64 and arm64, and the chart.
# Set the repository variable REGISTRY (as in registry.example/team), and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
env:
  REGISTRY: ${{ vars.REGISTRY }}
jobs:
  release:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: azure/setup-helm@v4
      - name: The tag, the package and the chart have one version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" pyproject.toml
          test "$(helm show chart charts/tailcut | grep -cxE "(version|appVersion): $version")" = 2
          test -n "$REGISTRY"
          echo "VERSION=$version" >>"$GITHUB_ENV"
      - run: make test test-slow releases
      - name: Point the chart at the image, and build it and the wheel
        run: |
          sed -i "s|^  repository: tailcut$|  repository: $REGISTRY/tailcut|" charts/tailcut/values.yaml
          make lowest
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Push the images and the chart
        env:
          USER_NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
          both=linux/amd64,linux/arm64
          docker buildx build --platform $both --push --tag "$REGISTRY/tailcut:$VERSION" .
          docker buildx build --platform $both --push --target torch --tag "$REGISTRY/tailcut:$VERSION-torch" .
          helm push "dist/tailcut-$VERSION.tgz" "oci://$REGISTRY/charts"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
