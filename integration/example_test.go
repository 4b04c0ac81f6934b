package integration

import (
	"flag"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

var builtCaddy = flag.String("caddy", "", "a binary from xcaddy.sh to serve the example with")

func TestExampleIsSticky(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	p.Program = *builtCaddy
	port := func(address string) string { return strings.TrimPrefix(address, "127.0.0.1:") }
	p.Env = []string{"PROXY_PORT=" + port(p.Site)}
	for _, number := range []string{"1", "2", "3"} {
		p.Env = append(p.Env, "BACKEND_"+number+"_PORT="+port(rig.FreeAddress()))
	}
	example, err := filepath.Abs("../Caddyfile.example")
	must(t, err)
	must(t, p.StartFile(example))

	var byHeader, byQuery placement
	for i := range 60 {
		byHeader, byQuery = append(byHeader, p.where("/", "X-User", keyName(i))), append(byQuery, p.where("/?user="+keyName(i)))
	}
	if wantSame(t, byHeader, byQuery); len(byHeader.counts()) != 3 {
		t.Errorf("served by %v", byHeader.counts())
	}
	owner := p.get("/", "X-User", "alice").Header.Get("X-Ring-Owner")
	wantIn(t, p.ring("lookup", "alice"), "owner     "+owner)
	p.ring("drain", owner)
	wantIn(t, p.get("/", "X-User", "alice").Header.Get("X-Ring-Reason"), "drained")
	wantIn(t, p.metrics(), `transitions_total{reason="drained",ring="default"} 1`)
}
