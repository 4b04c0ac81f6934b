package copies

import "testing"

func TestACacheThatHasLeftTheRingThatBroadcastsIsOutdatedOnlyForTheSameSource(t *testing.T) {
	for _, c := range []struct {
		mark   mark
		source string
		want   bool
	}{
		{mark{isListed: true}, "", true},
		{mark{isListed: true, source: "caches"}, "others", true},
		{mark{source: "caches"}, "caches", true},
		{mark{source: "caches"}, "others", false},
		{mark{source: "caches"}, "", false},
		{mark{}, "", false},
	} {
		seen := content{new(cache), c.source}
		seen.cache.setMark(c.mark, true)
		if got := seen.IsOutdated(); got != c.want {
			t.Errorf("with %+v, a ring with the source %q takes it to be outdated: %v", c.mark, c.source, got)
		}
	}
}
