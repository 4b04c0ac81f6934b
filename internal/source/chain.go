package source

import (
	"net/http"
	"slices"
)

// Options applies to all sources of a chain.
type Options struct {
	// Verbatim leaves the Host header and an absolute-form URI as they came, which is what other proxies hash.
	Verbatim bool
	MaxBody  int
}

// step is a place, with the index of its source.
type step struct {
	place
	source int
}

// Chain reads the first of several sources that a request has.
type Chain struct {
	Sources []Source
	// Browser and Prompt are the indexes of those sources, or NoSource.
	Browser, Prompt int

	steps []step
	// cookies has the names of those that are sources.
	cookies []string
}

// NoSource is the source of a request that has no key.
const NoSource = -1

// Compile takes clean sources.
func Compile(sources []Source, o Options) Chain {
	c := Chain{Sources: sources, Browser: NoSource, Prompt: NoSource}
	for i, s := range sources {
		switch s.Source {
		case "browser":
			c.Browser = i
		case "prompt":
			c.Prompt = i
		}
		if plain := s.Plain(); plain.Source == "cookie" {
			c.cookies = append(c.cookies, plain.Name)
		}
		for _, p := range s.protocol(o).places {
			c.steps = append(c.steps, step{p, i})
		}
	}
	// Odd values count only if no source has a regular one: the other order would be another placement.
	for i, s := range sources {
		read := oddTemplateReader(s.Text, o.MaxBody)
		if s.Source == "query" {
			read = func(r *http.Request) string { return oddQuery(r.URL.RawQuery, s.Name) }
		}
		if read != nil {
			c.steps = append(c.steps, step{place{read: read, inBody: s.InBody()}, i})
		}
	}
	return c
}

// Found is a request's key, with the index of the source that gave it.
type Found struct {
	Text   string
	Source int
	// LookedInBody is set if a source before that one has looked for its key in the body.
	LookedInBody bool
}

// Given has what a ring's features know of a request, and its sources cannot read by themselves.
type Given struct {
	// BrowserID and PromptKey are the keys of those sources, or "".
	BrowserID, PromptKey string
	// KnowsBody is set if a feature has made sense of the body, even of one that passes max_body.
	KnowsBody bool
	// Issuer is nil in a ring that learns no ids.
	Issuer Issuer
}

// Issuer knows the ids that backends have issued.
type Issuer interface {
	// HasIssued is asked about a text that may or may not be an id.
	HasIssued(id string) bool
}

// Find returns a request's key, and puts back what it reads of the body.
func (c *Chain) Find(r *http.Request, given Given) Found {
	found := Found{Source: NoSource}
	lookedBy := NoSource
	for i := range c.steps {
		s, text := &c.steps[i], ""
		switch {
		case s.read != nil:
			text = s.keyOf(r)
		case s.source == c.Browser:
			text = given.BrowserID
		default:
			text = given.PromptKey
		}
		if text == "" && lookedBy == NoSource && s.inBody && s.read != nil && (s.when == nil || s.when(r)) {
			lookedBy = s.source
		}
		if text == "" {
			continue
		}
		decides := !s.ambiguous || given.Issuer != nil && given.Issuer.HasIssued(text)
		if decides || found.Text == "" {
			found.Text, found.Source = text, s.source
		}
		if decides {
			break
		}
	}
	found.LookedInBody = lookedBy != NoSource && lookedBy != found.Source
	return found
}

// Others returns the keys that a request carries outside its body, besides the one that was found.
func (c *Chain) Others(r *http.Request, found Found) (keys []string) {
	for _, s := range c.steps {
		// The sources before it had nothing.
		if s.source <= found.Source || s.read == nil || s.inBody {
			continue
		}
		text := s.keyOf(r)
		if text != "" && text != found.Text && !slices.Contains(keys, text) {
			keys = append(keys, text)
		}
	}
	return keys
}
