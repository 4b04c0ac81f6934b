package integration

import "testing"

func TestFormerTablesAreKeptOnlyForAConfigThatReadsThem(t *testing.T) {
	t.Parallel()
	addresses := startPool(t, 2).addresses
	const shown = "header_down Previous {rp.ring.previous}"
	p := startProxy(t, ringOf(addresses[:1], "", ""))
	named := func() (count int) {
		for key := range 40 {
			if p.get("/", "X-Key", keyName(key)).Header.Get("Previous") == addresses[0] {
				count++
			}
		}
		return count
	}
	p.reload(ringOf(addresses, "", ""))
	p.reload(ringOf(addresses, "", shown))
	if count := named(); count > 0 {
		t.Errorf("a config without the placeholder has kept the former backend of %d keys", count)
	}
	for _, use := range []struct{ site, proxy string }{
		{"", shown},
		{"header >Previous {rp.ring.previous}\n", ""},
		{"map {rp.ring.previous} {was} {\n~(.+) ${1}\n}\n", "header_down Previous {was}"},
		{"", "handle_response {\nvars was {rp.ring.previous}\nheader Previous {vars.was}\nrespond ok\n}"},
	} {
		// This config lets go of what the last one has kept.
		p.reload(ringOf(addresses[:1], "", ""))
		p.reload(use.site + ringOf(addresses, "", use.proxy))
		if named() == 0 {
			t.Errorf("%q names no previous backend", use)
		}
	}
}
