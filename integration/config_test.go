package integration

import (
	"fmt"
	"strings"
	"testing"
)

func TestValidateNamesTheOptionAndItsLine(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	// The last line of options is the one at fault.
	for _, c := range []struct{ upstreams, options, want string }{
		{"a:80 b:80", "vnode 5", `unknown option \"vnode\"`},
		{"a:80 b:80", "headroom 1\nheadroom 2", "headroom: is repeated"},
		{"a:80 b:80", "balance_factor NaN", "balance_factor"},
		{"a:80 b:80", "weight a:80 +Inf", "weight"},
		{"a:80 b:80", "balance_factor 125", "use 1.25"},
		{"a:80 b:80", "vnodes 9000000", "vnodes: 18000000 points are past the limit"},
		{"a:80 b:80", "identity a:80 x\nidentity b:80 x", "identity b:80: a:80 has the identity"},
		{"a:80 b:80", "identity b:80 a:80", "identity b:80"},
		{"a:80 b:80", "weight a:80 2\nweight c:80 2", "weight c:80: no such upstream; the pool has a:80, b:80"},
		{"a:80 b:80", "identity c:80 x", "identity c:80: no such upstream"},
		{"a:80", "weight a:80 0", "weight: no member has a weight above 0"},
		{"a:80 b:80", "layout caddy\nweight a:80 2", "layout caddy cannot honour"},
		{"a:80 b:80", "layout nginx\nweight a:80 1.5", "fractional weight"},
		{"", "version green 0% green:80", "green has green:80, which the dynamic source can never give; write one of its names, as in app.test:80"},
		{"", "version green 0% 10.0.0.1:81", "can never give"},
		{"", "layout haproxy", "by position in a dynamic pool"},
	} {
		dynamic := ""
		if c.upstreams == "" {
			dynamic = "dynamic a app.test 80 {\nresolvers 127.0.0.1:1\n}"
		}
		config := p.Caddyfile("", ringOf(strings.Fields(c.upstreams), c.options, dynamic))
		line := strings.Count(config[:strings.Index(config, c.options)+len(c.options)], "\n") + 1
		_, stderr, err := p.try("", "validate", "--config", p.file("Caddyfile", config))
		if wantIn(t, stderr, c.want, fmt.Sprintf("Caddyfile:%d", line)); err == nil {
			t.Errorf("%q was accepted", c.options)
		}
	}
}

func TestValidateRefusesTooManyMembers(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	_, stderr, err := p.try("", "validate", "--config", p.configFile("many", ringOf([]string{"a:1-4097"}, "vnodes 1", "")))
	if wantIn(t, stderr, "4097 members are past the limit of 4096"); err == nil {
		t.Error("accepted")
	}
}
