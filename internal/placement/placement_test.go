package placement

import (
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func static(t *testing.T, spec Spec, dials ...string) *Table {
	t.Helper()
	table, err := spec.Static(dials)
	if err != nil {
		t.Fatal(err)
	}
	return table
}

func TestAddressesMatchHoweverTheyAreTyped(t *testing.T) {
	for typed, want := range map[string]string{
		"http://A:80": "a:80", "a": "a:80", "\tHTTPS://a/": "a:443", "h2c://a": "a:80", ":9001": ":9001", "tcp/a:1": "a:1",
		"pod.svc.:80": "pod.svc:80", "[0:0::1]": "[::1]:80", "unix+h2c//Run/a.sock": "unix//Run/a.sock",
		"{env.HOST}:80": "{env.HOST}:80", "http://a:8001-8003": "a:8001 a:8002 a:8003", "unix//a:1-2": "unix//a:1-2",
	} {
		if got := strings.Join(Expand(typed), " "); got != want {
			t.Errorf("%q: got %q, want %q", typed, got, want)
		}
	}
}

func TestANewAddressUnderTheSameIdentityMovesNothing(t *testing.T) {
	before := static(t, Spec{Layout: "native"}, "a:1", "b:1", "c:1")
	after := static(t, Spec{Layout: "native", Identity: map[string]string{"z:9": "b:1"}}, "z:9", "C:1", "a:1")
	if moved := ring.Diff(before.Ring, after.Ring).Moved; moved != 0 || before.Fingerprint != after.Fingerprint {
		t.Errorf("moved %v; fingerprints %s and %s", moved, before.Fingerprint, after.Fingerprint)
	}
	if got := after.Predecessors(before); !slices.Equal(got, []int{1, 2, 0}) {
		t.Errorf("predecessors %v", got)
	}
}

func TestAPositionIsNotTheSameBackend(t *testing.T) {
	spec := Spec{Layout: "haproxy"}
	if got := static(t, spec, "a:1", "z:1").Predecessors(static(t, spec, "a:1", "b:1")); !slices.Equal(got, []int{0, ring.None}) {
		t.Errorf("predecessors %v", got)
	}
}

// Proxies of two releases run side by side during an upgrade, and must not seem to disagree.
func TestFingerprintIsPinnedAndCoversKeysAndReplicas(t *testing.T) {
	spec := Spec{Layout: "native", Replicas: 1, Key: []string{"uri"}}
	base := static(t, spec, "a:1", "b:1").Fingerprint
	if base != "0ac15718c9c0" {
		t.Errorf("fingerprint %s", base)
	}
	for _, other := range []Spec{{Layout: "native", Replicas: 2, Key: spec.Key}, {Layout: "native", Replicas: 1, Key: []string{"path"}}} {
		if static(t, other, "a:1", "b:1").Fingerprint == base {
			t.Errorf("%+v has the same fingerprint", other)
		}
	}
}

func TestServersAreNumberedAsHAProxyDoes(t *testing.T) {
	ids := []string{"", "10", "", "4", "", "1"}
	numberServers(ids)
	if want := []string{"2", "10", "5", "4", "7", "1"}; !slices.Equal(ids, want) {
		t.Errorf("got %v, want %v", ids, want)
	}
}

func TestDynamicPools(t *testing.T) {
	table := Spec{Layout: "native", Weight: map[string]float64{"b.svc:1": 3, "gone:1": 2}}.Dynamic([]string{"b.svc.:1", "a.svc.:1", "A.svc.:1"})
	if want := []ring.Member{{Identity: "a.svc.:1", Weight: 1}, {Identity: "b.svc.:1", Weight: 3}}; !slices.Equal(table.Members, want) {
		t.Errorf("members %v", table.Members)
	}
	if table := (Spec{Layout: "haproxy", Identity: map[string]string{"a:1": "1"}}).Dynamic([]string{"a:1", "b:1"}); table.Err == nil {
		t.Error("a dynamic member was numbered by position")
	}
}

func TestListingABackupMovesNoKeyInAnyLayout(t *testing.T) {
	for _, layout := range []string{"native", "caddy", "nginx", "haproxy", "varnish"} {
		plain := static(t, Spec{Layout: layout}, "a:1", "b:1", "c:1")
		with := static(t, Spec{Layout: layout, Backup: []string{"y:1", "z:1"}}, "y:1", "a:1", "z:1", "b:1", "c:1")
		standby := with.Without([]bool{false, true, false, true, true})
		served := map[string]bool{}
		for i := range 300 {
			key := ring.NewKey(strings.Repeat("k", i))
			if before, after := plain.Preferred(key, 3), with.Preferred(key, 5); !slices.Equal(before, after[:3]) || with.Addresses[standby.Owner(key)] != after[3] {
				t.Fatalf("%s: %v became %v", layout, before, after)
			}
			served[with.Addresses[standby.Owner(key)]] = true
		}
		if len(served) != 2 || plain.Fingerprint == with.Fingerprint {
			t.Errorf("%s: the backups' keys went to %v, under the fingerprint %s", layout, served, with.Fingerprint)
		}
	}
}

func TestOptionsFindMembersWhateverTheirAddressFamily(t *testing.T) {
	spec := Spec{Layout: "native", Weight: map[string]float64{"a:1": 2}, Identity: map[string]string{"b:1": "x"}, Backup: []string{"c:1"}}
	table := spec.Dynamic([]string{"tcp4/a.:1", "tcp4/b.:1", "tcp6/c.:1"})
	if member, _ := table.Find("B:1"); member != 1 || table.Members[0].Weight != 2 || table.Members[1].Identity != "x" || !table.Backup[2] {
		t.Errorf("found %d in %+v", member, table)
	}
	if both := static(t, Spec{Layout: "native"}, "tcp4/a:1", "tcp6/a:1"); len(both.Members) != 2 {
		t.Errorf("members %v", both.Members)
	}
}

func TestAConfiguredIdentityDisplacesAnEqualAddress(t *testing.T) {
	spec := Spec{Layout: "native", Identity: map[string]string{"z:1": "a:1"}}
	table, alone := spec.Dynamic([]string{"a:1", "b:1", "z:1"}), spec.Dynamic([]string{"b:1", "z:1"})
	if len(table.Members) != 3 || !table.Backup[0] || ring.Diff(alone.Ring, table.Ring).Moved != 0 || table.ByPinName()["a:1"] != 2 {
		t.Errorf("%+v", table)
	}
}

func TestEqualPlacementsSharePoints(t *testing.T) {
	byURI, byHost := static(t, Spec{Layout: "native", Key: []string{"uri"}}, "a:1", "b:1"), static(t, Spec{Layout: "native", Key: []string{"host"}}, "a:1", "b:1")
	for _, other := range []Spec{{Layout: "native", VNodes: 9}, {Layout: "nginx"}, {Layout: "native", Weight: map[string]float64{"a:1": 2}}} {
		if byURI.Ring != byHost.Ring || static(t, other, "a:1", "b:1").Ring == byURI.Ring {
			t.Errorf("rings are shared wrongly with %+v", other)
		}
	}
}
