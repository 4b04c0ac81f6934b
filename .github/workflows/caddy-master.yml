# The module relies on Caddy's internals, which internal/caddyhost/assumptions.go lists.
# This finds a change to them before Caddy releases it.
name: Caddy master

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: stable
      - name: Take Caddy's master
        run: |
          go get github.com/caddyserver/caddy/v2@master
          go mod tidy
      - name: Build as users do
        run: ./xcaddy.sh
      # Without CI, the tests that need other programs skip themselves.
      # The Dockerfile names a released Caddy, so it cannot agree with go.mod here.
      - name: Test
        run: env -u CI go test -timeout 30m -skip TestDockerfileBuildsTheCaddyOfGoMod ./...
