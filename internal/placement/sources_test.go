package placement

import (
	"slices"
	"testing"
)

func TestAnAddressOfTwoNamesBelongsToTheFirstVersion(t *testing.T) {
	spec := Spec{Layout: "native", Versions: []Version{
		{Name: "blue", Upstreams: []string{"blue:80"}},
		{Name: "green", Percent: new(0.0), Upstreams: []string{"green:80", "10.0.0.4:80"}},
	}}
	sources := map[string][]string{
		"10.0.0.1:80": {"blue:80", "all:80"},
		"10.0.0.2:80": {"green:80", "blue:80"},
		"10.0.0.3:80": {"green:80"},
		"10.0.0.4:80": {"blue:80"},
	}
	table := spec.Discovered([]string{"10.0.0.4:80", "10.0.0.3:80", "10.0.0.2:80", "10.0.0.1:80"}, sources)
	wanted := []struct {
		version string
		names   []string
	}{{"blue", []string{"blue:80", "all:80"}}, {"blue", []string{"blue:80"}}, {"green", []string{"green:80"}}, {"green", nil}}
	for member, want := range wanted {
		if got := table.VersionName(member); got != want.version {
			t.Errorf("%s is in %q, want %s", table.Addresses[member], got, want.version)
		}
		if got := table.SourcesOf(member); !slices.Equal(got, want.names) {
			t.Errorf("%s is drained with %q, want %q", table.Addresses[member], got, want.names)
		}
	}
	if len(spec.Versions[0].Upstreams) != 1 {
		t.Errorf("the config's own versions were edited: %v", spec.Versions)
	}
}

func TestNamesThatNoOptionMentionsMoveNoKey(t *testing.T) {
	spec := Spec{Layout: "native", Weight: map[string]float64{"10.0.0.1:80": 2}}
	dials := []string{"10.0.0.2:80", "10.0.0.1:80"}
	byName := spec.Discovered(dials, map[string][]string{dials[0]: {"app:80"}, dials[1]: {"app:80"}})
	if want := spec.Dynamic(dials).Fingerprint; byName.Fingerprint != want {
		t.Errorf("the fingerprint is %s, want %s", byName.Fingerprint, want)
	}
}
