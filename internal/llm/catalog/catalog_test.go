package catalog

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

func TestParseList(t *testing.T) {
	for text, want := range map[string][]string{
		`{"object": "list", "data": null}`:                   {},
		`{"models": []}`:                                     {},
		`{"data": [{"id": "B:latest", "status": "ready"}]}`:  {"b"},
		`{"models": [{"key": "k", "variants": ["k@q4"]}]}`:   {"k", "k@q4"},
		`{"models": [{"slug": "a form that is not known"}]}`: nil,
		`{"error": "Unexpected endpoint"}`:                   nil,
		`{"data": "text"}`:                                   nil,
		`<html>`:                                             nil,
	} {
		list := ParseList([]byte(text))
		if (list == nil) != (want == nil) || list != nil && !slices.Equal(list.Listed, want) {
			t.Errorf("%s gives %+v, want %q", text, list, want)
		}
	}
}

func TestMergeGivesThePageThatIsAskedFor(t *testing.T) {
	lists := [][]byte{[]byte(`{"data": [{"id": "a"}, {"id": "b"}], "has_more": false}`), []byte(`{"data": [{"id": "b"}, {"id": "c"}]}`)}
	for query, want := range map[string]string{
		"limit=1&after_id=a":  `{"data":[{"id":"b"}],"first_id":"b","has_more":true,"last_id":"b"}`,
		"limit=1&before_id=c": `{"data":[{"id":"b"}],"first_id":"b","has_more":true,"last_id":"b"}`,
		"limit=-1&after_id=b": `{"data":[{"id":"c"}],"first_id":"c","has_more":false,"last_id":"c"}`,
		"after_id=gone":       `{"data":[],"first_id":null,"has_more":false,"last_id":null}`,
		"before_id=gone":      `{"data":[],"first_id":null,"has_more":false,"last_id":null}`,
	} {
		values, _ := url.ParseQuery(query)
		if got := string(Merge(lists, values)); got != want {
			t.Errorf("%s gives %s", query, got)
		}
	}
}

func TestManyKeysAndNamesCostABoundedAmount(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var c Catalog
		list := ParseList([]byte(`{"data": [{"id": "m"}]}`))
		inquiries := 0
		for i := range 2 * maxViews {
			for _, asker := range []Asker{0, Asker(i)} {
				if own, _ := c.Inquire(Question{Asker: asker, Model: fmt.Sprint(i), IsUnlisted: true}, time.Now()); own != nil {
					inquiries++
					own.SetList(Listed, list, nil)
					own.End()
				}
			}
		}
		if len(c.views) > maxViews || len(c.askedNames) > maxAskedNames || inquiries > maxViews+maxAskedNames {
			t.Errorf("there are %d views and %d names, after %d inquiries", len(c.views), len(c.askedNames), inquiries)
		}
		time.Sleep(2 * askInterval)
		for i := range maxViews {
			c.Inquire(Question{Asker: Asker(1<<32 + i)}, time.Now())
		}
		if len(c.running) != maxRunning {
			t.Errorf("%d inquiries run on a server that answers none", len(c.running))
		}
	})
}

const version1 = `{"version":1,"pools":{"":{"all_answered":true,"servers":{"a:80":{"models":["m","n"],"seen":946684800}}}}}`

func TestTheFileHasVersion1(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		owner := Owner{Folder: t.TempDir(), Name: "a/b"}
		var m Memory
		if err := m.Open(owner); err != nil {
			t.Fatal(err)
		}
		m.NoteList("", "a:80", []string{"m", "n"}, nil, time.Now())
		m.NoteAllAnswered("")
		m.Save()
		if text, err := os.ReadFile(filepath.Join(owner.Folder, "a%2Fb.json")); string(text) != version1 {
			t.Errorf("the file has %s: %v", text, err)
		}
	})
}

func TestSavesDoNotPileUpBehindADiskThatHangs(t *testing.T) {
	var m Memory
	if err := m.Open(Owner{Folder: t.TempDir(), Name: "ring"}); err != nil {
		t.Fatal(err)
	}
	const saves = 10
	returned := make(chan struct{}, saves)
	m.file.saveMu.Lock()
	for range saves {
		go func() {
			m.Save()
			returned <- struct{}{}
		}()
	}
	for range saves - 1 {
		<-returned
	}
	m.NoteList("", "a:80", []string{"m"}, nil, time.Now())
	m.file.saveMu.Unlock()
	<-returned
	if content, err := readFile(m.file.owner.Load().path()); !content.Pools[""].Servers["a:80"].Has("m") {
		t.Errorf("the save that has waited wrote %+v: %v", content, err)
	}
}

func TestARingFindsItsFile(t *testing.T) {
	for name, c := range map[string]struct {
		owner          Owner
		text           string
		isFound, fails bool
	}{
		"by its name":            {owner: Owner{Name: "default"}, text: version1, isFound: true},
		"by a server":            {owner: Owner{Name: "ring-2", Addresses: []string{"b:80", "a:80"}}, text: version1, isFound: true},
		"not another ring's":     {owner: Owner{Name: "ring-2", Addresses: []string{"b:80"}}, text: version1},
		"not if it has a name":   {owner: Owner{Name: "own", IsNamed: true, Addresses: []string{"a:80"}}, text: version1},
		"not if that is damaged": {owner: Owner{Name: "default"}, text: version1[:40], fails: true},
		"not in a later version": {owner: Owner{Name: "default"}, text: `{"version": 2}`, fails: true},
	} {
		c.owner.Folder = t.TempDir()
		if err := os.WriteFile(filepath.Join(c.owner.Folder, "default.json"), []byte(c.text), 0o600); err != nil {
			t.Fatal(err)
		}
		var m Memory
		err := m.Open(c.owner)
		if isFound := m.Pool("").Servers["a:80"].Has("n"); isFound != c.isFound || (err != nil) != c.fails {
			t.Errorf("%s: found is %v, with the error %v", name, isFound, err)
		}
	}
}

func TestServersThatComeAndGoDoNotPileUp(t *testing.T) {
	var m Memory
	now := time.Now()
	m.NoteList("", "rare:80", []string{"rare"}, nil, now)
	for i := range 100 {
		present := fmt.Sprint("pod", i)
		m.NoteList("", present, []string{"m"}, nil, now.Add(time.Duration(i)*time.Second))
		m.Renew("", func(address string) bool { return address == present }, now)
	}
	if servers := m.Pool("").Servers; len(servers) != 3 || !servers["rare:80"].Has("rare") || !servers["pod98"].Has("m") {
		t.Errorf("it remembers %v", servers)
	}
}
