name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  package:
    strategy:
      matrix:
        # The oldest Ubuntu, as a package needs the glibc that it was built with.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version, and that cargo binstall has an address
        run: |
          cargo metadata --no-deps --format-version 1 | jq -e '.packages[] | select(.name == "sandlease-cli")
            | "v" + .version == env.GITHUB_REF_NAME and .repository != null'
      - run: scripts/package | tee "$RUNNER_TEMP/package.log"
        shell: bash # Named, it has pipefail.
      - name: Check that the README has the oldest glibc
        if: runner.os == 'Linux'
        run: |
          needs=$(grep -o 'glibc .* or later' "$RUNNER_TEMP/package.log")
          grep -F "$needs" README.md
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: target/package/*

  publish:
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: packages
          merge-multiple: true
      - name: Publish, with this version's section of the changelog
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          awk -v version="${GITHUB_REF_NAME#v}" '/^## / { is_it = $2 == version; next } is_it' CHANGELOG.md |
            sed -E "s,\]\((docs/|CHANGELOG),]($GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/\1,g" > notes.md
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file notes.md packages/*
