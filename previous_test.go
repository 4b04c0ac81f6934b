package consistentring_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

// grow has the third app leave the pool and join it again.
func (w *world) grow() {
	whole := w.config
	w.config = strings.Replace(whole, "APP2 ", "", 1)
	w.reload()
	w.config = whole
	w.reload()
}

func TestOnlyABackendThatIsToldOfThePreviousOneRepeatsPurges(t *testing.T) {
	for directive, want := range map[string]int32{"header_down": 1, "header_up": 2} {
		lines := "lb_policy consistent_ring path {\nbroadcast PURGE\n}\n" + directive + " Previous {http.reverse_proxy.ring.previous}"
		inWorld(t, lines, func(t *testing.T, w *world) {
			w.grow()
			for i := range 60 {
				w.send(newUser(), http.MethodGet, fmt.Sprint("/", i))
			}
			before := w.apps[0].requests.Load()
			w.sendBody(newUser(), "PURGE", "/page", nil)
			if got := w.apps[0].requests.Load() - before; got != want {
				t.Errorf("with %s a purge arrived %d times, want %d", directive, got, want)
			}
		})
	}
}
