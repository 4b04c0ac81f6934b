package ring_test

import (
	"flag"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

var vectorFolder = flag.String("vectors", "testdata", "folder of <layout>-<case>.tsv placements to check")

// A failure here means that an upgrade would move users' keys. Never re-record a file to pass.
func TestRecordedPlacements(t *testing.T) {
	files, err := filepath.Glob(filepath.Join(*vectorFolder, "*.tsv"))
	if err != nil || len(files) == 0 {
		t.Fatalf("no vectors in %s: %v", *vectorFolder, err)
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			v := readVectors(t, file)
			r := build(t, v.layout, v.members)
			rest := r.Without(v.down...)
			for key, want := range v.placements {
				walked := r.Preferred(nil, ring.NewKey(key), 1, func(m int) bool { return v.up[m] })[0]
				if owner := rest.Owner(ring.NewKey(key)); v.addresses[owner] != want || walked != owner {
					t.Errorf("%q: owner %s, by walking %s, want %s", key, v.addresses[owner], v.addresses[walked], want)
				}
			}
		})
	}
}

type vectors struct {
	layout     ring.Layout
	members    []ring.Member
	addresses  []string
	up         []bool
	down       []int
	placements map[string]string
}

func readVectors(t *testing.T, file string) vectors {
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	name, _, _ := strings.Cut(filepath.Base(file), "-")
	v := vectors{placements: map[string]string{}, layout: map[string]ring.Layout{
		"native": ring.Native(2048), "caddy": ring.Caddy(), "nginx": ring.Nginx(), "haproxy": ring.HAProxy(), "varnish": ring.Varnish(67),
	}[name]}
	for line := range strings.Lines(string(text)) {
		switch fields := strings.Split(strings.TrimRight(line, "\r\n"), "\t"); {
		case fields[0] == "#server":
			weight, err := strconv.ParseFloat(fields[3], 64)
			if err != nil {
				t.Fatal(err)
			}
			if fields[4] == "down" {
				v.down = append(v.down, len(v.members))
			}
			v.members = append(v.members, ring.Member{Identity: fields[2], Weight: weight})
			v.addresses, v.up = append(v.addresses, fields[1]), append(v.up, fields[4] == "up")
		case len(fields) == 2:
			v.placements[fields[0]] = fields[1]
		}
	}
	if len(v.placements) == 0 {
		t.Fatal("no placements")
	}
	return v
}
