package cookie

import (
	"net/http"
	"testing"
)

func TestAPrivateResponseKeepsWhatIsNotAboutCaching(t *testing.T) {
	for _, c := range []struct{ field, said, want string }{
		{"Surrogate-Control", `content="ESI/1.0"`, `content="ESI/1.0", no-store`},
		{"Surrogate-Control", `Max-Age=60+30;edge, content="ESI/1.0";edge`, `content="ESI/1.0";edge, no-store`},
		{"Surrogate-Control", `no-store-remote;edge, content="A,B", no-store`, `content="A,B", no-store`},
		{"Surrogate-Control", `max-age=60, stale-if-error=60`, ``},
		{"Cache-Control", `private="A, B", max-age=60`, `private, max-age=60`},
	} {
		header := http.Header{c.field: {c.said}}
		MakePrivate(header)
		if got := header.Get(c.field); got != c.want {
			t.Errorf("%s: %s became %q, want %q", c.field, c.said, got, c.want)
		}
	}
}
