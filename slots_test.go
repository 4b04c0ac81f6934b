package consistentring_test

import (
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestAServerThatErredAtFirstIsAskedForItsSlotsAgain(t *testing.T) {
	for _, status := range []int32{http.StatusInternalServerError, http.StatusBadGateway} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			server := w.serveLLMs(2, tellingSlots)[0]
			server.Fault.Store(status)
			w.askMany(1)
			server.Fault.Store(0)
			time.Sleep(5 * time.Second)
			w.askMany(1)
			if slots := w.status().Members[0].Prompts.Slots; slots != 2 {
				t.Errorf("after a %d it is known to have %d slots", status, slots)
			}
		})
	}
}

// burst sends new chats all at once, and returns how long they take together.
func (w *world) burst(prompts int) time.Duration {
	start := time.Now()
	var clients sync.WaitGroup
	for range prompts {
		clients.Go(func() {
			if w.askMany(1) > 0 {
				w.t.Error("a prompt of the burst has failed")
			}
		})
		time.Sleep(time.Microsecond)
	}
	clients.Wait()
	return time.Since(start).Round(10 * time.Millisecond)
}

// servePair leaves two servers in the pool, whose prompts take half a second. Only the first tells its slots.
func (w *world) servePair(told, untold int) (servers []*rig.LLM) {
	w.config = strings.Replace(w.config, " APP2", "", 1)
	w.reload()
	for i, slots := range []int{told, untold} {
		l := rig.NewLLM(w.apps[i].address, slots, 500*time.Millisecond)
		l.Models = []string{"m"}
		l.TellsSlots = i == 0
		w.apps[i].handle(l.ServeHTTP)
		servers = append(servers, l)
	}
	return servers
}

func TestTheOptionGivesOneServersSlots(t *testing.T) {
	inWorld(t, byPrompt+" {\nslots APP1 1\n}", func(t *testing.T, w *world) {
		servers := w.servePair(8, 1)
		if took := w.burst(24); took != 1500*time.Millisecond {
			t.Errorf("24 prompts of 0.5s took %v in nine slots", took)
		}
		if queued := servers[0].Queued.Load() + servers[1].Queued.Load(); queued > 0 {
			t.Errorf("%d prompts have waited on a server", queued)
		}
		if slots := w.status().Members[1].Prompts.Slots; slots != 1 {
			t.Errorf("status shows %d slots", slots)
		}
	})
}
