package integration

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func question(document, number int) string {
	return fmt.Sprintf(`{"model": "m", "messages": [{"role": "user", "content": "%s Question %d?"}]}`, strings.Repeat(fmt.Sprint("Document ", document, ". "), 2000), number)
}

func queued(status report.Status) (bytes int64) {
	for _, m := range status.Members {
		bytes += m.Prompts.Queued
	}
	return bytes
}

func TestQuestionsOnADocumentGoWhereItIsCached(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	a, site := backends.addresses, recipe(t, recipes, "LLM servers", "caddyfile", backends.addresses)
	p, number := startProxy(t, site), 0
	ask := func() (homes placement) {
		number++
		for document := range 30 {
			homes = append(homes, p.post("/v1/chat/completions", question(document, number)).Body)
		}
		return homes
	}
	before := ask()
	p.reload(site)
	if wantSame(t, before, ask()); len(before.counts()) != 3 || p.status().Requests.OwnerShare != 1 || p.status().Pins.Live != 0 {
		t.Errorf("%v, with %+v", before.counts(), p.status())
	}
	wantIn(t, p.ring("status"), "0 B queued", "% from cache")
	wantIn(t, p.metrics(), `member_queued_bytes{ring="sessions",upstream="`+a[0]+`"} 0`, "member_cached_bytes_total", `outcome="cached"`)

	backends.backends[0].Kill()
	// Caddy does not retry a POST that it has begun on a kept-alive connection to the dead backend. A reload drops those.
	p.reload(site)
	moved := ask()
	wantOnlyMoved(t, before, moved, a[0])
	must(t, backends.backends[0].Start())
	eventually(t, "it is back", func() bool { return memberOf(p.status(), a[0]).State == "up" })
	// It has lost its cache, so nothing draws the documents back.
	wantSame(t, moved, ask())
	p.ring("drain", a[1])
	wantOnlyMoved(t, moved, ask(), a[1])
}

func TestAPromptIsQueuedUntilItsAnswersFirstByteOrItsEnd(t *testing.T) {
	t.Parallel()
	address, pieces := startDripper(t)
	p := startProxy(t, strings.Replace(ringOf([]string{address}, "key prompt", ""), "header X-Key", "header X-Session", 1))
	for document, end := range []func(response *http.Response, hangUp func()){
		func(response *http.Response, _ func()) {
			pieces <- "data"
			_, err := io.ReadFull(response.Body, make([]byte, 4))
			must(t, err)
		},
		func(_ *http.Response, hangUp func()) { hangUp() },
	} {
		ctx, hangUp := context.WithCancel(t.Context())
		request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+p.Site, strings.NewReader(question(document, 0)))
		// A request that another source places is queued too.
		request.Header.Set("X-Session", when(document == 0, "s"))
		response, err := p.client.Do(request)
		if must(t, err); queued(p.status()) < 20_000 {
			t.Errorf("with only the header there, %d bytes are queued", queued(p.status()))
		}
		end(response, hangUp)
		eventually(t, "the queue is empty", func() bool { return queued(p.status()) == 0 })
		hangUp()
		_ = response.Body.Close()
	}
	p.reload(strings.Replace(ringOf([]string{rig.FreeAddress()}, "", "lb_retries 2"), "header X-Key", "prompt", 1))
	response, err := p.client.Post("http://"+p.Site, "application/json", strings.NewReader(question(0, 0)))
	must(t, err)
	if must(t, response.Body.Close()); response.StatusCode != http.StatusBadGateway || queued(p.status()) != 0 {
		t.Errorf("status %d left %d bytes", response.StatusCode, queued(p.status()))
	}
}

func TestFewSlotsRecipeQueuesNothingOnAServer(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, recipe(t, recipes, "Servers with few slots", "caddyfile", backends.addresses))
	answered := make(chan string, 7)
	for sent := range 7 {
		go func() { answered <- p.post("/hold", question(0, sent)).Body }()
		eventually(t, "the request is held or turned back", func() bool {
			return backends.held() > sent || !strings.Contains(p.metrics(), `outcome="unavailable",ring="sessions"} 0`)
		})
	}
	if slices.ContainsFunc(backends.backends, func(b *backend) bool { return b.held.Load() != 2 }) {
		t.Errorf("%+v", p.status().Members)
	}
	backends.release()
	for range 7 {
		<-answered
	}
}

func TestSeveralModelsRecipe(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	p := startProxy(t, recipe(t, recipes, "Several models", "caddyfile", a))
	for i := range 20 {
		model := []string{"/small", "/large"}[i%2]
		if reply := p.post(model+"/v1/chat/completions", question(i, 0)); slices.Index(a, reply.Body)/2 != i%2 || reply.Header.Get("Seen-Uri") != "/v1/chat/completions" {
			t.Errorf("%s went to %s", model, reply.Body)
		}
	}
}
