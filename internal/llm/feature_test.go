package llm_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// server is an LLM server with one slot, whose prompts take a second.
type server struct {
	*fakeproxy.Backend
	*rig.LLM
}

// withServers runs a test with a ring that has the prompt source, and one server for each model.
func withServers(t *testing.T, models []string, test func(*testing.T, *fakeproxy.Process, *fakeproxy.Ring, []server)) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = func(c *fakeproxy.Config) {
			c.SetSources(source.Source{Source: "prompt"})
			noLimit := func(backend.Upstream) int { return 0 }
			c.Read = llm.New(llm.Config{RequestLimit: noLimit, Folder: t.TempDir()}, &c.Definition).Reader(c.Read)
		}
		var servers []server
		var backends []*fakeproxy.Backend
		for i, model := range models {
			l := rig.NewLLM(fmt.Sprint("llm:", 1+i), 1, time.Second)
			l.Models = []string{model}
			l.TellsSlots = true
			b := &fakeproxy.Backend{Address: l.Name, Handler: l.ServeHTTP}
			servers = append(servers, server{b, l})
			backends = append(backends, b)
		}
		test(t, p, p.Load(backends...), servers)
	})
}

// chat returns a call with a conversation's turns, each of which is long enough to be worth a cache.
func chat(ctx context.Context, model string, turns ...string) *http.Request {
	var messages []string
	for _, turn := range turns {
		messages = append(messages, fmt.Sprintf(`{"role": "user", "content": %q}`, strings.Repeat(turn, 500)))
	}
	body := fmt.Sprintf(`{"messages": [%s], "model": %q}`, strings.Join(messages, ", "), model)
	r := fakeproxy.NewRequest(ctx, http.MethodPost, "/v1/chat/completions", "", body)
	r.Header.Set("Content-Type", "application/json")
	return r
}

func TestAPromptGoesToAServerWithItsModel(t *testing.T) {
	withServers(t, []string{"small", "large", "small"}, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, servers []server) {
		for i := range 20 {
			if got := ring.Do(chat(t.Context(), "large", fmt.Sprint("question ", i))).From; got != servers[1].Address {
				t.Fatalf("prompt %d went to %q, which lacks its model", i, got)
			}
		}
	})
}

func TestAConversationStaysOnTheServerThatHasItCached(t *testing.T) {
	withServers(t, []string{"m", "m", "m"}, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, _ []server) {
		used := map[string]bool{}
		for i := range 30 {
			opening := fmt.Sprint("question ", i)
			home := ring.Do(chat(t.Context(), "m", opening)).From
			used[home] = true
			if got := ring.Do(chat(t.Context(), "m", opening, "and then?")).From; got != home {
				t.Errorf("conversation %d went from %s to %q", i, home, got)
			}
		}
		if len(used) != 3 {
			t.Errorf("30 conversations have used only %v", used)
		}
	})
}

func TestPromptsWaitInTheRingForAFreeSlot(t *testing.T) {
	withServers(t, []string{"m", "m"}, func(t *testing.T, p *fakeproxy.Process, ring *fakeproxy.Ring, servers []server) {
		began := time.Now()
		var clients sync.WaitGroup
		for range 6 {
			clients.Go(func() {
				if call := ring.Do(chat(t.Context(), "m", "the same question")); call.Status != http.StatusOK {
					t.Errorf("a prompt got the status %d", call.Status)
				}
			})
		}
		p.Sleep(time.Second / 2)
		if got := p.Status().Queue.Waiting; got != 4 {
			t.Errorf("%d prompts wait, want 4", got)
		}
		clients.Wait()
		if took := time.Since(began); took != 3*time.Second {
			t.Errorf("six prompts of a second took %v in two slots", took)
		}
		for _, s := range servers {
			if queued := s.Queued.Load(); queued != 0 {
				t.Errorf("%d prompts found no free slot on %s", queued, s.Address)
			}
		}
	})
}

func TestAClientThatHangsUpInTheQueueTakesNoSlot(t *testing.T) {
	withServers(t, []string{"m"}, func(t *testing.T, p *fakeproxy.Process, ring *fakeproxy.Ring, servers []server) {
		running := ring.Open(chat(t.Context(), "m", "first"))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if went := ring.Do(chat(ctx, "m", "second")).Went; went != nil {
			t.Errorf("with no slot free, a prompt went to %v", went)
		}
		running.Finish()
		p.Sleep(0)
		status := p.Status()
		if got := status.Queue.Waiting; got != 0 {
			t.Errorf("%d prompts still wait", got)
		}
		if got := status.Members[0].Prompts.Running; got != 0 {
			t.Errorf("%d slots of %s are still taken", got, servers[0].Address)
		}
	})
}

func TestAFailedPromptGoesToThreeServersAtMost(t *testing.T) {
	for _, status := range []int{http.StatusServiceUnavailable, http.StatusTooManyRequests} {
		withServers(t, []string{"m", "m", "m", "m"}, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, servers []server) {
			ring.Do(chat(t.Context(), "m", "first"))
			for _, s := range servers {
				s.Fault.Store(int32(status))
			}
			call := ring.Do(chat(t.Context(), "m", "second"))
			if len(call.Went) != 3 {
				t.Errorf("with the status %d, the prompt went to %v", status, call.Went)
			}
			if call.Status != status {
				t.Errorf("the client got the status %d, want the servers' %d", call.Status, status)
			}
		})
	}
}

func TestTheListOfModelsHasThoseOfAllServersOnce(t *testing.T) {
	withServers(t, []string{"small", "large", "small"}, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, _ []server) {
		list := ring.Do(fakeproxy.NewRequest(t.Context(), http.MethodGet, "/v1/models", "", "")).Body
		for _, model := range []string{"small", "large"} {
			if count := strings.Count(list, model); count != 1 {
				t.Errorf("%s is %d times in %s", model, count, list)
			}
		}
	})
}
