# A tag vX.Y.Z publishes the binaries, the image and the chart. It needs the variable REGISTRY, as
# HOST/PATH, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 0}
      - run: grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: rustup default 1.100
      - run: make test

  build:
    needs: test
    strategy:
      matrix:
        include:
          - {runner: ubuntu-22.04, platform: linux-amd64}
          - {runner: ubuntu-22.04-arm, platform: linux-arm64}
          - {runner: macos-15, platform: darwin-arm64}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.100
      - run: cargo build --locked --profile dist
      - run: tar -czf cardinal-${{ matrix.platform }}.tar.gz LICENSE -C target/dist cardinal
      - if: runner.os == 'Linux'
        run: |
          scripts/build --profile dist
          scripts/image "$REGISTRY/cardinal:${GITHUB_REF_NAME#v}-${{ matrix.platform }}" \
            image-${{ matrix.platform }}.tar target/dist/cardinal
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.platform }}
          path: "*.tar*"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with: {merge-multiple: true}
      - name: Log in
        env:
          USER_NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
      - name: Push the image
        run: |
          image=$REGISTRY/cardinal:${GITHUB_REF_NAME#v}
          for platform in linux-amd64 linux-arm64; do
            skopeo copy "oci-archive:image-$platform.tar" "docker://$image-$platform"
          done
          docker buildx imagetools create --tag "$image" "$image-linux-amd64" "$image-linux-arm64"
      - name: Push the chart
        run: |
          sed -i "s|repository: localhost/cardinal|repository: $REGISTRY/cardinal|" charts/cardinal/values.yaml
          helm package charts/cardinal
          helm push cardinal-*.tgz "oci://$REGISTRY/charts"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum cardinal-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md cardinal-* SHA256SUMS schemas/*.json
