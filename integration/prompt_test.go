package integration

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const llmPage = "../docs/llm.md"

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
	a, site := backends.addresses, recipe(t, llmPage, "LLM servers", "caddyfile", backends.addresses)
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
	if wantSame(t, before, ask()); len(before.counts()) != 3 || p.status().Requests.OwnerShare != 1 {
		t.Errorf("%v, with %+v", before.counts(), p.status())
	}
	wantIn(t, p.ring("status"), "0 B queued", "% from cache")
	wantIn(t, p.metrics(), `member_queued_bytes{ring="default",upstream="`+a[0]+`"} 0`, "member_cached_bytes_total", `outcome="cached"`)

	backends.backends[0].Kill()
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
